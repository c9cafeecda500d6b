"""The float model in the forms that contenders read. Eager's process makes them, unless the shelf has them."""

import functools
import subprocess
import traceback
from pathlib import Path

import torch
from torch import nn

from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.models import int8
from stridewise.bench.models.loading import Inputs, map_tensors, tensors_in
from stridewise.bench.runners.onnx_tools import FUSED, TRACED, operators
from stridewise.bench.runners.state import as_arrays, load_float, read_state
from stridewise.errors import UnsupportedError

_ONNX_OPSET = 20  # the first with GELU as one operator
_ATTENTION_OPSET = 23  # and with attention


def _in_float32(case: Case, files: CaseFiles) -> tuple[nn.Module, Inputs]:
    """The other runtimes take a float32 model, and lower its precision themselves."""
    model, inputs = load_float(case, files)
    return model.float(), map_tensors(lambda x: x.float() if x.is_floating_point() else x, inputs)


def torchao(case: Case, files: CaseFiles) -> Path:
    return int8.quantize_onto(files.shelf, lambda: (load_float(case, files)[0], read_state(files)["calibration"]))


def onnx(case: Case, files: CaseFiles) -> Path:
    """A model with attention is exported twice, written out and as one operator: either may suit a runtime better."""

    def write(folder: Path) -> None:
        model, inputs = _in_float32(case, files)
        export = functools.partial(torch.onnx.export, model, inputs, input_names=list(as_arrays(inputs)))
        # The tracing exporter takes a fraction of the time of the newer one, and needs no package beyond onnx.
        export(str(folder / TRACED), opset_version=_ONNX_OPSET, dynamo=False)
        if "Softmax" not in operators(folder / TRACED):
            return
        try:
            export(folder / FUSED, opset_version=_ATTENTION_OPSET, dynamo=True, external_data=False)
        except Exception:  # it refuses some models that tracing takes, with errors of no common base
            traceback.print_exc()
            (folder / FUSED).unlink(missing_ok=True)
        else:
            if "Attention" not in operators(folder / FUSED):
                (folder / FUSED).unlink()

    return files.shelf.get("onnx", write, ("torch", "onnx", "onnxscript"))


def ncnn(case: Case, files: CaseFiles) -> Path:
    """ncnn takes one sample at a time, so that is what pnnx is shown."""

    def write(folder: Path) -> None:
        import pnnx

        model, inputs = _in_float32(case, files)
        inputs = map_tensors(lambda x: x[:1], inputs)
        torch.jit.trace(model, inputs, check_trace=False, strict=False).save(folder / "model.pt")
        shapes = ",".join(f"{list(x.shape)}{'f32' if x.is_floating_point() else 'i64'}" for x in tensors_in(inputs))
        command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes.replace(' ', '')}", "fp16=0"]
        status = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL).returncode
        if status or not (folder / "model.ncnn.bin").exists():
            raise UnsupportedError(f"pnnx ended with status {status}")
        for path in set(folder.iterdir()) - set(folder.glob("model.ncnn.*")):
            path.unlink()

    return files.shelf.get("ncnn", write, ("torch", "pnnx"))
