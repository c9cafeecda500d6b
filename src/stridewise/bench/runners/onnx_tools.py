"""What the makers of ONNX Runtime and OpenVINO advise doing to a model before it is run, with their own tools."""

from pathlib import Path
from typing import Any

import numpy as np

from stridewise.bench.case import CaseFiles

TRACED, FUSED = "model.onnx", "attention.onnx"
_ORT = ("onnx", "onnxruntime")


def exports(files: CaseFiles) -> dict[str, Path]:
    """The exported files, by what each adds to the description of a variant."""
    if files.source.is_file():
        return {"": files.source}
    paths = {"": files.source / TRACED, ", Attention operator": files.source / FUSED}
    return {label: path for label, path in paths.items() if path.exists()}


def operators(path: Path) -> set[str]:
    import onnx

    return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}


def is_transformer(files: CaseFiles) -> bool:
    return {"Softmax", "MatMul"} <= operators(exports(files)[""])


def _origin(export: Path) -> str:
    return f"{export.parent.name}/{export.name}"


def _calibration(files: CaseFiles, names: set[str]) -> list[dict[str, np.ndarray]]:
    stacked = {name: array for name, array in np.load(files.calibration).items() if name in names}
    return [dict(zip(stacked, batch, strict=True)) for batch in zip(*stacked.values(), strict=True)]


def optimized_for_ort(files: CaseFiles, export: Path) -> Path:
    """After ONNX Runtime's transformer optimiser, with the rules for the model's kind of input."""

    def write(folder: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        rank = next(iter(np.load(files.inputs).values())).ndim
        # The session applies the other levels. Applied here as well, they can make a file that it refuses.
        model = optimize_model(str(export), {4: "vit", 3: "bart"}.get(rank, "bert"), opt_level=0)
        model.save_model_to_file(str(folder / "model.onnx"))

    return files.shelf.get("ort-optimized", write, _ORT, _origin(export)) / "model.onnx"


def _preprocessed_for_ort(files: CaseFiles, export: Path) -> Path:
    def write(folder: Path) -> None:
        from onnxruntime.quantization import quant_pre_process

        # Symbolic shapes serve dynamic sizes, and these are static.
        quant_pre_process(export, folder / "model.onnx", skip_symbolic_shape=True)

    return files.shelf.get("ort-preprocessed", write, _ORT, _origin(export)) / "model.onnx"


def quantized_for_ort(files: CaseFiles, export: Path, form: str) -> Path:
    """With uint8 activations and int8 weights scaled for each channel. `form` is QDQ, QOperator or dynamic.

    On x86 without VNNI its sums saturate, so the weights get 7 bits there, as its manual advises.
    """
    from stridewise.codegen.target import host_machine

    machine = host_machine()
    saturates = machine.is_x86 and machine.features.isdisjoint(("avxvnni", "avx512vnni"))

    def write(folder: Path) -> None:
        import onnx
        from onnxruntime import quantization as q

        source, target = _preprocessed_for_ort(files, export), folder / "model.onnx"
        settings: dict[str, Any] = {"per_channel": True, "weight_type": q.QuantType.QInt8, "reduce_range": saturates}
        if form == "dynamic":
            q.quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gemm"], **settings)
            return
        batches = iter(_calibration(files, {port.name for port in onnx.load(source).graph.input}))

        class Reader(q.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(batches, None)

        q.quantize_static(source, target, Reader(), q.QuantFormat[form], activation_type=q.QuantType.QUInt8, **settings)

    return files.shelf.get(f"ort-{form}", write, _ORT, f"{_origin(export)} {saturates}") / "model.onnx"


def quantized_for_openvino(files: CaseFiles, export: Path) -> Path:
    def write(folder: Path) -> None:
        import nncf
        import openvino as ov

        model = ov.Core().read_model(export)
        batches = _calibration(files, {name for port in model.inputs for name in port.get_names()})
        kind = nncf.ModelType.TRANSFORMER if is_transformer(files) else None
        model = nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches), model_type=kind)
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)

    return files.shelf.get("nncf", write, ("openvino", "nncf"), _origin(export)) / "model.xml"
