"""Whole models with random weights, against eager in float64."""

import copy
import itertools
import re

import pytest
import torch

import stridewise as sw
from benchmarks import zoo
from stridewise.bench.models.int8 import quantize
from stridewise.bench.models.loading import ModelSpec, load_model, tensors_in
from stridewise.bench.session import relative_error
from tests.engines.harness import needs_kernels

pytestmark = [pytest.mark.slow, needs_kernels]
STRICT = sw.Policy(fallback=False)
ATEN_COMPUTE = re.compile(r"(aten|mkldnn|mkl)::.*(conv(olution|\dd|_)|pool|norm|mm|matmul|linear|mean)")
QUANTIZED = (
    *zoo.HEADLINE,
    *("vit_small_patch16_224", "resnext50_32x4d", "densenet121", "regnety_016", "mobilenetv3_large_100"),
    *("mobilenetv4_conv_small", "tf_efficientnetv2_b0", "ghostnet_100", "inception_v3", "ese_vovnet19b_dw"),
)


@pytest.fixture(autouse=True)
def _nothing_captured_yet():
    torch.compiler.reset()


def error(actual, expected):
    return relative_error(*([x.numpy() for x in tensors_in(value)] for value in (actual, expected)))


def assert_right_on_our_kernels(model, x, exact):
    fast = sw.compile(model, STRICT)
    actual = fast(x)
    assert error(actual, exact) <= 1e-4
    assert [y.stride() for y in tensors_in(actual)] == [y.stride() for y in tensors_in(model(x))]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert not {event.name for event in profile.events() if ATEN_COMPUTE.match(event.name)}


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", zoo.HEADLINE)
@torch.no_grad()
def test_every_format_and_grad_mode(name, batch):
    model, (x,) = load_model(ModelSpec(name, batch))
    exact, formats = copy.deepcopy(model).double()(x.double()), (torch.contiguous_format, torch.channels_last)
    for form, mode in itertools.product(formats, (torch.no_grad, torch.inference_mode)):
        torch.compiler.reset()
        with mode():
            assert_right_on_our_kernels(model, x.clone(memory_format=form), exact)


@pytest.mark.parametrize("name", [*zoo.CLASSIFIERS, *zoo.SEGMENTERS, *zoo.DETECTORS, *zoo.OTHERS])
@torch.no_grad()
def test_each_family(name):
    model, (x,) = load_model(ModelSpec(name))
    assert_right_on_our_kernels(model, x, copy.deepcopy(model).double()(x.double()))


@pytest.mark.parametrize("name", zoo.HEADLINE[:4])
def test_gradients_are_about_as_exact_as_eagers(name):
    model, (x,) = load_model(ModelSpec(name, 8))

    def gradients(dtype, compile=lambda net: net):
        net = copy.deepcopy(model).to(dtype).train()
        y = compile(net)(x.to(dtype))
        y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y))
        return torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])

    exact, ours = gradients(torch.float64), gradients(torch.float32, lambda net: sw.compile(net, STRICT))
    assert error(ours, exact) <= 10 * error(gradients(torch.float32), exact)


@pytest.mark.parametrize("name", QUANTIZED)
@torch.no_grad()
def test_int8_needs_no_aten(name):
    pytest.importorskip("torchao")
    model, inputs = load_model(ModelSpec(name))
    steps = sw.explain(quantize(model, [inputs]), *inputs).steps
    assert not {step.ops[0] for step in steps if step.engine == "aten"}
    assert any("int8" in step.problem.partition("->")[0] for step in steps if step.flops)
