import pytest
import torch

from stridewise.layout import channels_last, contiguous
from stridewise.pytorch.eager_layout import has_rule, result_layouts
from tests.layout.cases import FAMILIES, cases, layout_of, meta_of

aten = torch.ops.aten


def assert_agrees(family, count):
    for case, results in cases(seed=0, count=count, families=[family]):
        assert has_rule(case.op), case
        assert case.inferred(results) == [layout_of(result) for result in results], case


@pytest.mark.parametrize("count", [400, pytest.param(100_000 // len(FAMILIES), marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_layouts_are_eagers(family, count):
    assert_agrees(family, count)


@pytest.mark.parametrize("family", ["convolution", "convolution_backward"])
def test_convolution_without_onednn(family, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_agrees(family, 400)


def test_an_operator_without_a_rule_is_contiguous():
    x = meta_of(torch.empty(3, 3).t())
    assert not has_rule(aten.linalg_matrix_exp.default)
    assert result_layouts(aten.linalg_matrix_exp.default, (x,), {}, [((3, 3), torch.float32)]) == [contiguous((3, 3))]


def test_a_view_that_eagers_strides_forbid_is_a_reshape():
    x = meta_of(torch.empty(2, 3).t())
    assert result_layouts(aten.view.default, (x, [6]), {}, [((6,), torch.float32)]) == [contiguous((6,))]


def test_a_gpu_convolution_follows_its_operands():
    x = meta_of(torch.empty(2, 3, 4, 4, 4))._replace(layout=channels_last((2, 3, 4, 4, 4)), device=torch.device("cuda"))
    w = x._replace(layout=contiguous((5, 3, 1, 1, 1)))
    args = x, w, None, [1], [0], [1], False, [0], 1
    shape = (2, 5, 4, 4, 4)
    assert result_layouts(aten.convolution.default, args, {}, [(shape, x.dtype)]) == [channels_last(shape)]
