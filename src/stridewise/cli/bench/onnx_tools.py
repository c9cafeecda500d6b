"""What the makers of ONNX Runtime and OpenVINO advise doing to a model before it is run, with their own tools."""

from pathlib import Path
from typing import Any

import numpy as np

from stridewise.cli.bench.case import CaseFiles

_ORT = ("onnx", "onnxruntime")


def exported(files: CaseFiles) -> Path:
    return files.source / "model.onnx"


def is_transformer(files: CaseFiles) -> bool:
    import onnx

    graph = onnx.load(exported(files), load_external_data=False).graph
    return {"Softmax", "MatMul"} <= {node.op_type for node in graph.node}


def _calibration(files: CaseFiles, names: set[str]) -> list[dict[str, np.ndarray]]:
    stacked = {name: array for name, array in np.load(files.calibration).items() if name in names}
    return [dict(zip(stacked, batch, strict=True)) for batch in zip(*stacked.values(), strict=True)]


def fused_for_ort(files: CaseFiles) -> Path:
    """After ONNX Runtime's transformer optimiser, with the rules for the model's kind of input."""

    def write(folder: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        rank = next(iter(np.load(files.inputs).values())).ndim
        model = optimize_model(str(exported(files)), {4: "vit", 3: "bart"}.get(rank, "bert"))
        model.save_model_to_file(str(folder / "model.onnx"))

    return files.shelf.get("ort-fused", write, _ORT, files.source.name) / "model.onnx"


def _preprocessed_for_ort(files: CaseFiles) -> Path:
    def write(folder: Path) -> None:
        from onnxruntime.quantization import quant_pre_process

        # Symbolic shapes serve dynamic sizes, and these are static.
        quant_pre_process(exported(files), folder / "model.onnx", skip_symbolic_shape=True)

    return files.shelf.get("ort-preprocessed", write, _ORT, files.source.name) / "model.onnx"


def quantized_for_ort(files: CaseFiles, form: str) -> Path:
    """With uint8 activations and int8 weights scaled for each channel. `form` is QDQ, QOperator or dynamic."""

    def write(folder: Path) -> None:
        import onnx
        from onnxruntime import quantization as q

        source, target = _preprocessed_for_ort(files), folder / "model.onnx"
        settings: dict[str, Any] = {"per_channel": True, "weight_type": q.QuantType.QInt8}
        if form == "dynamic":
            q.quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gemm"], **settings)
            return
        batches = iter(_calibration(files, {port.name for port in onnx.load(source).graph.input}))

        class Reader(q.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(batches, None)

        q.quantize_static(source, target, Reader(), q.QuantFormat[form], activation_type=q.QuantType.QUInt8, **settings)

    return files.shelf.get(f"ort-{form}", write, _ORT, files.source.name) / "model.onnx"


def quantized_for_openvino(files: CaseFiles) -> Path:
    def write(folder: Path) -> None:
        import nncf
        import openvino as ov

        model = ov.Core().read_model(exported(files))
        batches = _calibration(files, {name for port in model.inputs for name in port.get_names()})
        kind = nncf.ModelType.TRANSFORMER if is_transformer(files) else None
        model = nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches), model_type=kind)
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)

    return files.shelf.get("nncf", write, ("openvino", "nncf"), files.source.name) / "model.xml"
