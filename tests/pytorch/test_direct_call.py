"""A warm call does without Dynamo, and notices all that its guards would."""

import contextlib
import copy
import dataclasses
import gc
import random
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stridewise as sw
from stridewise.compat.guards import frames, objects, tree
from stridewise.pytorch import backend, direct_call
from tests.engines.harness import needs_kernels

pytestmark = [needs_kernels, pytest.mark.skipif(not objects.IS_KNOWN, reason="this Python has no direct call")]
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def on_aten(monkeypatch):
    """Graphs run as Dynamo gives them, which keeps hundreds of captures quick."""
    monkeypatch.setattr(backend, "keep_whole", lambda module: None)
    monkeypatch.setattr(backend, "with_eager_strides", lambda module, *_: module.forward)
    monkeypatch.setattr(backend.silence, "_watched_call", lambda _, call, args, kwargs: call(*args, **kwargs))


def compiled(model, **settings):
    return torch.compile(model, backend=backend.backend, **settings)


def watch_call(fast, *args, **kwargs):
    """The result, and whether the call did without Dynamo."""
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name))
    try:
        return fast(*args, **kwargs), "compile_wrapper" not in names
    finally:
        sys.setprofile(None)


def is_direct(fast, *args, **kwargs):
    fast(*args, **kwargs), fast(*args, **kwargs)
    return watch_call(fast, *args, **kwargs)[1]


def small_net():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()


def compiled_in_place(model):
    model.compile(backend=backend.backend)
    return model


@pytest.mark.parametrize("compiler", [compiled, sw.compile, compiled_in_place, lambda m: compiled(lambda x: m(x))])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_warm_call_is_direct_and_follows_weights(compiler, mode):
    model, x = small_net(), torch.randn(2, 4)
    fast = compiler(model)
    with mode():
        assert is_direct(fast, x)
        model[0].weight.data[1, 2] = 9
        result, direct = watch_call(fast, x)
        close(result, model.forward(x))
    assert direct


def test_training_is_direct_too():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(6, 4)
    eager, fast = copy.deepcopy(model), compiled(model)
    with torch.enable_grad():
        for _ in range(4):
            result, direct = watch_call(fast, x)
            (result.exp().sum() + eager(x).exp().sum()).backward()
            for weight in (*model.parameters(), *eager.parameters()):
                weight.data -= 0.01 * weight.grad
    close(model.state_dict(), eager.state_dict())
    assert direct


def test_a_dynamic_graph_is_direct_for_every_size_that_its_guards_take():
    model = small_net()

    def function(x, scale):
        return model(x) * scale + (x.shape[0] if x.shape[0] > 4 else 0), x.shape[0] + 1

    fast, seen = compiled(function, dynamic=True), set()
    for rows, scale in [(2, 1.5), (3, 1.5), (7, 1.5), (3, 1.5), (9, 1.5), (1, 1.5), (3, -2.0), (2, -2.0), (1, 1.5)]:
        result, direct = watch_call(fast, x := torch.randn(rows, 4), scale)
        close(result, function(x, scale))
        kind = rows > 1, rows > 4, scale
        assert direct == (kind in seen)
        seen.add(kind)


def test_a_route_for_any_size_minds_the_sizes_strides_and_ranks_that_are_fixed(on_aten):
    def function(x, others):
        return x.sum(0) + x.shape[0] * x.shape[-1] + x.stride(-1) + x.ndim + 10 * others["y"].shape[0]

    fast = compiled(function)
    for rows in (2, 3):
        fast(torch.randn(rows, 4), {"y": torch.randn(5)})
    assert watch_call(fast, torch.randn(9, 4), {"y": torch.randn(5)})[1]
    for x, length in (torch.randn(6, 4), 7), (torch.randn(6, 5), 5), (torch.randn(4, 6).t(), 5), (torch.randn(6), 5):
        close(fast(x, others := {"y": torch.randn(length)}), function(x, others))


def test_arguments_are_told_apart(on_aten):
    model, table = small_net(), torch.randn(4, 4)

    def function(a, b, *rest, k=2, **named):
        y = model(a) * (1 if a is b else 2) + (3 if b is table else 4) + table + b.stride(0) + int(b.requires_grad)
        return {"y": y * k + sum(named.values()), "names": [len(name) for name in named], "rest": len(rest)}

    x, z, fast = torch.randn(4, 4), torch.randn(4, 4), compiled(function)
    calls = [((x, b), {}) for b in (z, x, z.t(), z.double(), table, nn.Parameter(z), z.clone())]
    calls += [((x, z), named) for named in ({"k": 2}, {"k": 3}, {"k": -0.0}, {"k": True}, {"p": x, "qq": z})]
    calls += [((x, z), {"qq": z, "p": x}), ((x, z, [x]), {}), ((z, x), {}), ((x,), {"b": z})]
    for args, named in calls * 3:
        close(fast(*args, **named), function(*args, **named))
    assert is_direct(fast, x, z, k=3)


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    label: str


def test_results_are_built_and_side_effects_made(on_aten):
    def function(x, log):
        log.append(y := x * 2)
        return Result(y + 1, "name")

    fast = compiled(function)
    for _ in range(3):
        result, direct = watch_call(fast, x := torch.randn(3), log := [])
        close((result.value, log), (x * 2 + 1, [x * 2]))
    assert direct and result.label == "name"


def breaks_its_graph(x):
    y = x * 2
    torch._dynamo.graph_break()
    return y + 1


def draws_in_python(x):
    return x + random.random()


def reads_a_gradient(x):
    return x + 1 if x.grad is None else x + x.grad


@pytest.mark.parametrize("function", [breaks_its_graph, draws_in_python, reads_a_gradient])
def test_what_cannot_be_watched_goes_through_dynamo(function, on_aten):
    fast, x = compiled(function), torch.randn(3)
    assert not is_direct(fast, x)
    x.grad = torch.ones(3)
    fast(x)
    results = [(random.seed(1), run(x))[1] for run in (fast, function)]
    close(*results)


def test_an_unknown_kind_of_guard_means_no_direct_call(on_aten, monkeypatch):
    monkeypatch.setattr(tree, "_OF_DICTS", set())
    assert not is_direct(compiled(small_net()), torch.randn(2, 4))


def test_modes_that_dynamo_acts_on_go_through_it(on_aten):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    model, x = small_net(), torch.randn(2, 4)
    fast = compiled(model)
    for mode in (Counting, lambda: torch.device("cpu"), lambda: torch.compiler.set_stance("force_eager")):
        assert is_direct(fast, x)
        with mode():
            assert not is_direct(fast, x)
    close(compiled(lambda x: fast(x) + 1, fullgraph=True)(x), model(x) + 1)
    inner = compiled(lambda x: model(x))
    assert is_direct(inner, x)
    close(compiled(lambda x: inner(x) + 1, fullgraph=True)(x), model(x) + 1)
    close(compiled(lambda x: breaks_its_graph(inner(breaks_its_graph(x))))(x), model(x * 2 + 1) * 2 + 1)


def test_a_reset_is_noticed(on_aten):
    model, x = small_net(), torch.randn(2, 4)
    fast = compiled(model)
    assert is_direct(fast, x)
    torch.compiler.reset()
    assert not watch_call(fast, x)[1]


def test_inputs_and_replaced_weights_are_not_kept():
    model, x = small_net(), torch.randn(2, 4)
    fast = compiled(model)
    assert is_direct(fast, x)
    gone = weakref.ref(x), weakref.ref(model[0].weight)
    model[0].weight, x = nn.Parameter(torch.ones(4, 4)), None
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_a_weight_that_another_thread_replaces_during_the_walk_is_not_kept(on_aten, monkeypatch):
    model, x, walk = small_net(), torch.randn(2, 4), frames.Walk

    def disturbed(*arguments):
        done = walk(*arguments)
        thread = threading.Thread(target=setattr, args=(model[0], "weight", nn.Parameter(torch.randn(4, 4))))
        thread.start(), thread.join()
        return done

    fast = compiled(model)
    with monkeypatch.context() as patch:
        patch.setattr(frames, "Walk", disturbed)
        fast(x)
    close(fast(x), model(x))


def test_a_model_that_changes_at_every_call_is_seldom_walked(on_aten, monkeypatch):
    model, x, walks, walk = small_net(), torch.randn(2, 4), [], frames.Walk
    monkeypatch.setattr(frames, "Walk", lambda *arguments: walks.append(1) or walk(*arguments))
    fast = compiled(model)
    for step in range(100):
        model.step = step
        fast(x)
    assert len(walks) == 7


SOURCE = """
import torch
from torch import nn

GAIN, TABLE, ORDER, FLAGS = 2, {"a": 1, "b": 2}, [1, 2], {"x"}

def shift(x, by=1, *, sign=1):
    return x + by * sign

def closure():
    factor = 2
    def scale(x):
        return x * factor
    def change(value):
        nonlocal factor
        factor = value
    return scale, change

class Settings:
    bonus = 1
    def __init__(self):
        self.power = 1
    @property
    def twice(self):
        return 2 * self.power

class Slotted:
    __slots__ = ("offset",)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0), nn.LeakyReLU(0.5)
    def forward(self, x):
        return self.act(self.norm(self.linear(x)))

class Negated(Block):
    def forward(self, x):
        return -Block.forward(self, x)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.settings, self.slotted = nn.ModuleList([Block()]), Settings(), Slotted()
        self.scale, self.set_factor = closure()
        self.slotted.offset, self.plain = 0, torch.ones(4)
    def forward(self, x, extra=1):
        for block in self.blocks:
            x = block(x)
        for index, value in enumerate(TABLE.values()):
            x = x + index * value
        x = shift(self.scale(x)) * GAIN + ORDER[0] * len(ORDER) + extra + getattr(self, "optional", 0) + self.plain
        x = x + self.settings.twice + self.settings.bonus + self.slotted.offset + ("y" in FLAGS)
        return x + torch.is_grad_enabled() + self.blocks[0].linear.bias.requires_grad + torch.ones(()).element_size()
"""


def toggle(holder, name, value):
    delattr(holder, name) if name in vars(holder) else setattr(holder, name, value)


def changes(m, net, stack):
    """Each takes 1 or 2, or flips something. `m` is the net's Python module, and `stack` undoes what is global."""
    handles = {}

    def hook(name, register):
        if name in handles:
            return handles.pop(name).remove()
        handles[name] = register(lambda module, inputs, y=None: (inputs[0] if y is None else y) + 1)
        stack.callback(handles[name].remove)

    def block():
        return net.blocks[0]

    def new_dict(n):
        block().act.__dict__ = vars(block().act) | {"negative_slope": n / 4}

    return {
        "a weight": lambda n: setattr(block().linear, "weight", nn.Parameter(torch.randn(4, 4))),
        "its memory": lambda n: setattr(block().linear.weight, "data", torch.randn(4, 4).t()),
        "its values": lambda n: block().linear.weight.data.neg_(),
        "its gradient": lambda n: block().linear.bias.requires_grad_(n == 1),
        "a buffer": lambda n: setattr(block().norm, "running_mean", torch.randn(4)),
        "a plain tensor": lambda n: setattr(net, "plain", torch.randn(4)),
        "its shape": lambda n: net.plain.unsqueeze_(0) if net.plain.ndim == 1 else net.plain.squeeze_(0),
        "a module": lambda n: setattr(block(), "linear", nn.Linear(4, 4)),
        "more modules": lambda n: net.blocks.append(m.Block().eval()) if len(net.blocks) < 2 else net.blocks.pop(0),
        "a class": lambda n: setattr(block(), "__class__", (m.Block, m.Negated)[n - 1]),
        "a setting": lambda n: setattr(block().act, "negative_slope", n / 4),
        "a whole __dict__": new_dict,
        "training": lambda n: net.train(n == 1),
        "an optional attribute": lambda n: toggle(net, "optional", 5),
        "an inner forward": lambda n: toggle(block().act, "forward", torch.tanh),
        "the outer forward": lambda n: toggle(net, "forward", types.MethodType(lambda self, x: x * 3, net)),
        "an inner hook": lambda n: hook("inner", block().act.register_forward_hook),
        "a hook before a block": lambda n: hook("before", block().register_forward_pre_hook),
        "an outer hook": lambda n: hook("outer", net.register_forward_hook),
        "a global": lambda n: setattr(m, "GAIN", n),
        "an entry": lambda n: m.TABLE.update(b=n),
        "the order of keys": lambda n: m.TABLE.update({(key := next(iter(m.TABLE))): m.TABLE.pop(key)}),
        "an item": lambda n: m.ORDER.reverse(),
        "a length": lambda n: m.ORDER.append(1) if len(m.ORDER) < 3 else m.ORDER.pop(),
        "a set": lambda n: m.FLAGS.symmetric_difference_update({"y"}),
        "a closure": lambda n: net.set_factor(n),
        "a default": lambda n: setattr(m.shift, "__defaults__", (n,)),
        "a keyword's default": lambda n: m.shift.__kwdefaults__.update(sign=n),
        "forward's default": lambda n: setattr(m.Net.forward, "__defaults__", (n,)),
        "code": lambda n: setattr(
            m.shift, "__code__", eval(f"lambda x, by=1, *, sign=1: x + {n} * by * sign").__code__
        ),
        "what a property reads": lambda n: setattr(net.settings, "power", n),
        "a class attribute": lambda n: setattr(m.Settings, "bonus", n),
        "a shadowed class attribute": lambda n: toggle(net.settings, "bonus", 7),
        "a slot": lambda n: setattr(net.slotted, "offset", n),
        "grad mode": lambda n: torch.set_grad_enabled(n == 1),
        "the default dtype": lambda n: torch.set_default_dtype((torch.float32, torch.float64)[n - 1]),
        "autocast": lambda n: torch.set_autocast_enabled("cpu", n == 1),
    }


@contextlib.contextmanager
def changing_net():
    module = types.ModuleType("changing")
    exec(SOURCE, vars(module))
    settings = {"recompile_limit": 999, "accumulated_recompile_limit": 999}
    with contextlib.ExitStack() as stack, torch._dynamo.config.patch(settings):
        stack.callback(torch.set_default_dtype, torch.float32)
        stack.callback(torch.set_autocast_enabled, "cpu", False)
        net = module.Net().eval()
        yield net, changes(module, net, stack)


def test_each_change_is_noticed_by_a_direct_call(on_aten):
    with changing_net() as (net, possible):
        fast, x = compiled(net), torch.randn(3, 4)
        for name, change in possible.items():
            for n in (1, 2):
                for _ in range(direct_call._PAID_OFF + 8):
                    fast(x)
                assert watch_call(fast, x)[1] or (name, n) == ("an outer hook", 2), name
                change(n)
                close(fast(x), net(x), msg=name)
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_changes_give_eagers_results(seed, on_aten):
    chance, direct = random.Random(seed), 0
    with changing_net() as (net, possible):
        del possible["the default dtype"]  # new modules would have it
        fast = compiled(net)
        for _ in range(30):
            names = chance.sample(sorted(possible), chance.randint(1, 3))
            for name in names:
                possible[name](chance.randint(1, 2))
            x = torch.randn(chance.choice([3, 3, 5]), 4)
            close(fast(x), net(x), msg=str(names))
            for _ in range(direct_call._PAID_OFF + 8):
                fast(x)
            result, was_direct = watch_call(fast, x)
            close(result, net(x), msg=str(names))
            direct += was_direct
    assert direct >= 5


@pytest.mark.parametrize("exported", [False, True], ids=["traced", "exported"])
def test_a_graph_module_is_called_directly_and_its_changes_are_seen(exported):
    x = torch.randn(3, 4)
    model = torch.export.export(small_net(), (x,)).module() if exported else torch.fx.symbolic_trace(small_net())
    fast = compiled(model)
    assert is_direct(fast, x)
    close(fast(x), model(x))
    if exported:
        with pytest.raises(ValueError, match="tree spec"):
            fast([x])
    handle = model.register_forward_hook(lambda module, args, y: y + 1)
    assert not is_direct(fast, x)
    close(fast(x), model(x))
    handle.remove()
    output = model.graph.output_node()
    with model.graph.inserting_before(output):
        output.args = torch.fx.map_arg(output.args, lambda y: model.graph.call_function(torch.neg, (y,)))
    model.recompile()
    assert model(x).min() < 0
    close(fast(x), model(x))
