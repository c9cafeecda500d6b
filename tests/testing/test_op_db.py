"""Every entry of the database on a seeded subset of its cases. `stridewise conform` runs them all."""

import zlib

import pytest
import torch

import stridewise as sw
from stridewise.compat.schemas import Operator, operator_name
from stridewise.pytorch.capture.whole_ops import restore_gradients
from stridewise.pytorch.lowering.table import RULES
from stridewise.testing import Make, check, op_db
from stridewise.testing.case import Case
from stridewise.testing.gradients import backward_of
from stridewise.testing.native import Native
from tests.testing.sweeps import a_third_quick

ON_RESULTS = ("values", "strides", "nonfinite", "inputs", "dtypes", "errors", "meta")


def is_captured(info):
    return isinstance(info.op, Native) and info.op.captured


def turn(info, choices):
    """Entries take turns at what is too dear for all of them."""
    return choices[zlib.crc32(info.name.encode()) % len(choices)]


def assert_conforms(info, **options):
    report = check(info, **options)
    assert report.results
    assert not report.failures, str(report)


@pytest.mark.parametrize("info", a_third_quick(op_db), ids=lambda info: info.name)
def test_entry(info):
    first, *others = info.dtypes_on("cpu")
    assert_conforms(info, dtypes=first, checks=ON_RESULTS, limit=2 if is_captured(info) else 4)
    if others:
        assert_conforms(info, dtypes=turn(info, others), checks=ON_RESULTS, limit=1)


@pytest.mark.parametrize("info", [info for info in op_db if not is_captured(info)], ids=lambda info: info.name)
def test_engines_agree(info):
    assert_conforms(info, dtypes=info.dtypes_on("cpu")[0], checks="engines", limit=1)


@pytest.mark.parametrize(
    "info", a_third_quick([info for info in op_db if info.differentiable], 1), ids=lambda info: info.name
)
def test_gradients(info):
    dtypes = info.dtypes_on("cpu")[:2]
    assert_conforms(info, dtypes=turn(info, dtypes), checks="gradients", limit=1)


@pytest.mark.parametrize("info", op_db[::6], ids=lambda info: info.name)
def test_compiled(info):
    assert_conforms(info, dtypes=info.dtypes_on("cpu")[0], checks="compiled", limit=1)


@pytest.mark.slow
@pytest.mark.parametrize("info", op_db, ids=lambda info: info.name)
def test_entry_in_full(info):
    assert_conforms(info)


def test_every_function_has_an_entry():
    names = [info.name for info in op_db]
    assert len(set(names)) == len(names)
    assert set(sw.functional.__all__) - set(names) == set()


def test_every_operator_of_graph_has_an_entry():
    not_operators = {"tensor", "tensor_like", "output", "plans", "build"}
    synonyms = {"pooling", "swish"}
    methods = {name for name in vars(sw.Graph) if not name.startswith("_")} - not_operators - synonyms
    assert {f"graph.{name}" for name in methods} - {info.name for info in op_db} == set()


def both_ways(case):
    forward = case.info.op.function
    backward = backward_of(case, forward)
    return lambda *args, **kwargs: (forward(*args, **kwargs), backward(*args, **kwargs))


def spelling(sample):
    """What picks an operator's overload, and its gradient's: the kinds of the arguments, and words among them."""

    def kind(argument):
        if isinstance(argument, torch.Tensor):
            return argument.ndim, argument.dtype
        return argument if isinstance(argument, str | bool) else type(argument)

    return tuple(map(kind, sample.args)), tuple((name, kind(value)) for name, value in sample.kwargs.items())


@pytest.mark.slow
def test_every_lowered_operator_is_reached_by_an_entry():
    # Tracing one function gives none of these: the backend's own rewrites do, and the training tests run them.
    missing = set(RULES) - {"batch_norm_elemt.default", "detach.default", "lift_fresh.default", "reshape.default"}
    missing -= {f"stridewise::{name}.default" for name in ("dropout", "attention", "attention_backward")}
    # Capture decomposes these; the entry `interpolate` reaches them through `sw.functional`.
    missing = {name for name in missing if not ("upsample_" in name and "backward" not in name)}
    # Only a GPU gives these; tests/pytorch/lowering/test_attention.py lowers them.
    missing -= {f"_scaled_dot_product_{kernel}_attention.default" for kernel in ("flash", "efficient", "cudnn")}
    missing -= {"_fused_rms_norm.default", "_fused_rms_norm_backward.default"}
    # Only a saved model takes these, or they need torchvision; their entries are exported, not captured.
    missing -= {
        f"{name}.default" for name in ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive")
    }
    missing -= {"torchvision::nms.default", "torchvision::roi_align.default"}
    # Only symbolic sizes bring the first two, and only recurrent cells the others; the tests of those run them.
    missing -= {"prims::convert_element_type.default", "true_divide.Tensor"}
    missing -= {"unsafe_split.Tensor", "unsafe_split_with_sizes.default"}
    for info in filter(is_captured, op_db):
        dtype = info.dtypes_on("cpu")[0]
        samples = list({spelling(sample): sample for sample in reversed(list(info.samples(Make(dtype))))}.values())
        for sample in samples[-1:] if info.name.startswith(("conv", "avg_pool", "max_pool")) else samples:
            case = Case(info, sample, dtype, 0, "given", 0)
            graph = Native(both_ways(case) if info.differentiable else info.op.function).graph(sample)
            restore_gradients(graph.graph)  # as the backend does
            targets = [node.target for node in graph.graph.nodes]
            missing -= {operator_name(target) for target in targets if isinstance(target, Operator)}
    assert not missing, " ".join(sorted(missing))


def test_an_entry_cannot_pass_on_aten():
    x = torch.eye(3)
    with pytest.raises(sw.NoPlanError, match="fallback=False"):
        Native(torch.cumprod, captured=True)(x, 0)
    with pytest.raises(sw.NoPlanError, match="fallback=False"):
        Native(sw.functional.avg_pool2d)(x.long()[None], 2)
