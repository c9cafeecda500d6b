"""A compiled module's other methods."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
X = torch.ones(2, 4)
front_ends = pytest.mark.parametrize("compiled", [sw.compile, lambda f: torch.compile(f, backend="stridewise")])


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Base(nn.Sequential):
    subclasses = ()

    def __init_subclass__(cls):
        Base.subclasses += (cls,)

    def generate(self, x):
        return self(self.forward(x))


class Net(Base):
    def generate(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().generate(x)

    def stream(self, x):
        yield self(x)

    def encode(self, x):
        return self[0](x)

    def selves(self):
        return copy.deepcopy(self), pickle.loads(pickle.dumps(self)), type(self)(), self.__class__()

    def itself(self):
        return self


def net():
    return Net(nn.Linear(4, 4), nn.Tanh()).eval()


def runs_in_eager(call):
    with torch.profiler.profile() as profile:
        call()
    return "aten::linear" in {event.key for event in profile.key_averages()}


@front_ends
def test_a_method_that_calls_the_module_is_compiled(compiled):
    model = net()
    fast = compiled(model)
    torch.testing.assert_close(fast.generate(X), model.generate(X))
    assert model.calls == 2 and Base.subclasses == (Net,)
    assert not runs_in_eager(lambda: (fast.generate(X), list(fast.stream(X))))
    assert runs_in_eager(lambda: model.generate(X))
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        other.generate(X)
        assert not runs_in_eager(lambda other=other: other.generate(X))


def test_within_a_method_the_module_is_still_itself():
    model = net()
    fast = sw.compile(model)
    assert fast.itself() is model and [type(other) for other in fast.selves()] == [Net] * 4
    assert inspect.signature(fast.generate) == inspect.signature(model.generate)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fast.generate))(X), model.generate(X))
    torch.testing.assert_close(sw.compile(fast.generate, fullgraph=True)(X), model.generate(X))


def test_calling_forward_skips_the_hooks_as_in_eager():
    model = net()
    model.register_forward_hook(lambda module, x, y: y + 1)
    torch.testing.assert_close(sw.compile(model).generate(X), model.generate(X))


@front_ends
def test_a_method_that_never_calls_the_module_is_pointed_out_once(compiled):
    fast = compiled(net())
    with pytest.warns(sw.StridewiseWarning, match=r"sw.compile\(model.encode\)") as caught:
        fast.encode(X), fast.encode(X)
    assert len(caught) == 1
    with pytest.raises(sw.Error, match="fallback=False"):
        sw.compile(net(), sw.Policy(fallback=False)).encode(X)


def test_other_backends_are_left_alone():
    model = net()
    sw.compile(model)
    assert torch.compile(model, backend="eager").generate == model.generate


@pytest.mark.slow
def test_transformers_generate():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    fast, options = sw.compile(model), dict(inputs=torch.tensor([[3, 4, 5]]), max_new_tokens=5, do_sample=False)
    assert torch.equal(fast.generate(**options), model.generate(**options))
    assert not runs_in_eager(lambda: fast.generate(**options))
