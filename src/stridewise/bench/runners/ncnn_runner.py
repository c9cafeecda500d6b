"""ncnn, on the files that pnnx made. It runs without torch in its process."""

import time

import numpy as np

from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.timing import Runner
from stridewise.errors import UnsupportedError


def ncnn(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    import ncnn as library

    arrays = [x.astype(np.int32 if x.dtype.kind in "iu" else np.float32) for x in np.load(files.inputs).values()]
    arrays = [np.ascontiguousarray(x) for x in arrays]
    samples = [[library.Mat(x).clone() for x in sample] for sample in zip(*arrays, strict=True)]
    half = case.spec.dtype == "bfloat16"
    library.set_omp_num_threads(threads)

    def variant(winograd: bool) -> Runner:
        start = time.perf_counter()
        net = library.Net()
        net.opt.num_threads = threads
        net.opt.use_vulkan_compute = False
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = half
        net.opt.use_winograd_convolution = winograd
        stem = files.source / "model.ncnn"
        if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
            raise UnsupportedError("it cannot load what pnnx made of the model; --verbose names the layer")
        names = sorted(net.output_names(), key=lambda name: (len(name), name))  # out0, out1, ...

        def run(sample: list[object]) -> list[np.ndarray]:
            with net.create_extractor() as extractor:
                for index, x in enumerate(sample):
                    extractor.input(f"in{index}", x)
                results = [extractor.extract(name) for name in names]
                if any(status for status, _ in results):
                    raise UnsupportedError("a layer failed; --verbose may name it")
                return [np.array(result) for _, result in results]

        def call() -> list[list[np.ndarray]]:
            return [run(sample) for sample in samples]

        return Runner(call, [np.stack(output) for output in zip(*call(), strict=True)], time.perf_counter() - start)

    precision = "bf16" if half else "f32"
    return {f"{precision}, Winograd": variant(True), f"{precision}, no Winograd": variant(False)}
