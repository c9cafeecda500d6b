"""The operator database on the Triton engines alone, in the interpreter; and their kernels compiled for sm_90."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import stridewise as sw
from stridewise.engines import registered
from stridewise.engines.cuda import device
from stridewise.pytorch.capture.devices import unserved
from stridewise.testing import Make, check, op_db
from stridewise.testing.db.entries import LEFT_TO_ATEN
from stridewise.testing.native import Native
from stridewise.testing.opinfo import FLOATS
from tests.engines.cuda.support import compile_for_hopper

# The interpreter's tensors are the CPU's, where a quantised product is made an integer one. A card's stays in float.
# Triton takes extrema of floats only, and leaves those of integers to ATen.
ENTRIES = [
    replace(info, dtypes=FLOATS) if info.name in ("amax", "amin") else info
    for info in op_db
    if isinstance(info.op, Native) and LEFT_TO_ATEN not in info.skips and not info.name.endswith(".quantized")
]
# The interpreter takes seconds over a dense convolution, which a card leaves to cuDNN.
QUICK = [
    info
    for info in ENTRIES
    if not info.name.endswith(".compiled") and ("conv" not in info.name or info.name.endswith("1d"))
]
# Between them these reach every kind of kernel that inference has.
REPRESENTATIVES = ("conv1d", "conv_transpose1d", "linear", "avg_pool2d", "max_pool2d", "adaptive_avg_pool2d")
REPRESENTATIVES += ("pad", "interpolate", "pixel_shuffle", "cat", "pointwise.chain", "softmax", "layer_norm", "to")


def conform(info, **options):
    others = [engine.name for engine in registered() if not engine.name.startswith(("triton.", "aten"))]
    with sw.use(sw.Policy(exclude_engines=others)):
        report = check(info, **options)
    assert not report.failures, report
    return report


@pytest.mark.parametrize("info", QUICK, ids=lambda info: info.name)
def test_a_sample_of_every_operator(info, interpreter):
    dtypes = info.dtypes_on(torch.device("cpu"))
    conform(info, dtypes=dtypes[len(info.name) % len(dtypes)], checks=("values", "strides"), limit=1)
    if info.name in REPRESENTATIVES:
        assert interpreter
        for source in interpreter:
            compile_for_hopper(source)


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d"])
def test_depthwise_samples(name, interpreter):
    (info,) = (info for info in ENTRIES if info.name == name)

    def depthwise(make):
        found = [s for s in info.samples(make) if s.args[0].numel() and s.args[1].shape[1] == 1]
        return [s for s in found if s.kwargs.get("groups", s.args[6] if len(s.args) > 6 else 1) > 1]

    conform(replace(info, samples=depthwise), dtypes=torch.float16, checks="values", layouts="given")
    compile_for_hopper(next(source for source in interpreter if source.name == "depthwise"))


@pytest.mark.slow
@pytest.mark.parametrize("info", ENTRIES, ids=lambda info: info.name)
def test_every_sample_of_every_operator(info, interpreter):
    conform(info, checks=("values", "strides", "nonfinite"), layouts=("given", "channels_last"))
    for source in interpreter:
        compile_for_hopper(source)


def test_a_zero_point_is_not_read_as_a_bias(interpreter):
    with sw.use(sw.Policy(exclude_engines=[engine.name for engine in registered() if engine.name.startswith("cpu.")])):
        info = op_db["linear.quantized"]
        with pytest.raises(sw.NoPlanError, match="takes_zero_point"):
            next(iter(info.samples(Make(torch.uint8))))(info.op)


def test_without_the_extra_no_engine_but_aten_serves_cuda(monkeypatch):
    monkeypatch.setattr(device.importlib.util, "find_spec", lambda name: None)
    device.has_extra.cache_clear()
    try:
        assert [engine.name for engine in registered() if "cuda" in engine.devices] == ["aten"]
        assert "`cuda` extra" in unserved(torch.device("cuda"))
    finally:
        device.has_extra.cache_clear()


def test_registering_the_engines_imports_neither_library():
    code = "import sys, stridewise.engines as e; e.registered(); print({'cudnn', 'triton'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
