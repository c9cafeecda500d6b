"""Replay, on a stand-in for CUDA's graphs that keeps the interpreter's launches with their addresses."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from stridewise.errors import StridewiseWarning
from stridewise.ir.types import DType
from stridewise.layout import Layout
from stridewise.pytorch import cuda_graphs
from stridewise.pytorch.cuda_graphs import MAX_GRAPHS, Replayed
from stridewise.pytorch.lowering import Lowering
from stridewise.runtime import WeightSet, program
from stridewise.tuning.executable import Executable
from tests.engines.cuda.support import only_triton


class Stream(NamedTuple):
    name: object
    device: str = "cpu"

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


@pytest.fixture
def card(interpreter, monkeypatch):
    """As on a card, a captured launch does not run, and what is allocated in a capture belongs to the graph."""
    from stridewise.engines.cuda.triton import _launch

    card = SimpleNamespace(graphs=weakref.WeakSet(), capture=None, stream=Stream("default"), launches=0, replays=0)
    card.refusal, interpret, one_at_a_time = None, _launch.interpret, threading.Lock()

    card.workspaces = {}  # cuBLAS's, by stream

    class Graph:
        def __del__(self):
            card.workspaces.pop(self.stream, None)

        def capture_begin(self, capture_error_mode):
            assert card.stream.name != "default" and card.capture is None
            self.launches, self.pool, card.capture = [], [], self
            self.stream = card.stream
            card.graphs.add(self)

        def capture_end(self):
            card.capture = None

        def replay(self):
            card.replays += 1
            with one_at_a_time:
                for action, addresses in self.launches:
                    action(addresses)

    def queued(launch):
        action = interpret(launch)

        def run(addresses):
            card.launches += 1
            if card.capture is None:
                return action(addresses)
            if card.refusal:
                raise RuntimeError(card.refusal)
            card.capture.launches.append((action, addresses))

        return run

    def pooled(allocate):
        def run(*args):
            tensor = allocate(*args)
            if card.capture is not None:
                card.capture.pool.append(tensor)
            return tensor

        return run

    @contextlib.contextmanager
    def on_stream(stream):
        before, card.stream = card.stream, stream
        try:
            yield
        finally:
            card.stream = before

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        Stream=lambda device: Stream(object()),
        stream=on_stream,
        device=lambda _: contextlib.nullcontext(),
        current_stream=lambda: card.stream,
        is_current_stream_capturing=lambda: card.capture is not None,
    )
    monkeypatch.setattr(cuda_graphs, "cuda", cuda)
    monkeypatch.setattr(cuda_graphs, "clear_cublas_workspaces", card.workspaces.clear)
    monkeypatch.setattr(_launch, "interpret", queued)
    monkeypatch.setattr(program, "allocate", pooled(program.allocate))
    card.on_stream = on_stream
    return card


def scaling(x, w):
    """x * w + 1, with w read in place."""
    g = Lowering("cpu")
    a, b = (g.input(Layout(t.shape, t.stride()), DType.float32) for t in (x, w))
    g.output(g.map(lambda a, b: a * b + 1, a, b), Layout(x.shape, (1, x.shape[0])))
    replayed, none = Replayed(Executable(g, only_triton()).run, "cpu", [1]), WeightSet(())
    return lambda *inputs: replayed(inputs, none)[0]


@pytest.mark.parametrize(
    "view", [lambda x: x[:4, :8].clone(), lambda x: x[1:5, 1::2], lambda x: x[3, :8].expand(4, 8)], ids="abc"
)
def test_replays_follow_inputs_and_weights_and_results_are_the_callers(card, view):
    w, calls = torch.randn(8), []
    run = scaling(view(torch.randn(6, 16)), w)
    for number in range(5):
        x = view(torch.randn(6, 16))
        w.data.mul_(1.5)
        launches = card.launches
        with torch.inference_mode(number % 2 == 1):
            calls.append((run(x, w), x * w + 1))
    assert card.replays == 3 and card.launches == launches
    for y, expected in calls:
        torch.testing.assert_close(y, expected)
        assert y.stride() == (1, 4)


def test_other_weights_and_other_streams_get_other_graphs_up_to_a_limit(card):
    x, weights = torch.randn(4, 8), [torch.randn(8) for _ in range(MAX_GRAPHS)]
    run = scaling(x, weights[0])
    with card.on_stream(Stream("second")):
        for _ in range(3):
            torch.testing.assert_close(run(x, weights[0]), x * weights[0] + 1)
    for w in weights * 3:
        torch.testing.assert_close(run(x, w), x * w + 1)
    assert len(card.graphs) == card.replays == MAX_GRAPHS


def test_a_failed_capture_warns_once_and_runs_plainly(card):
    x, w = torch.randn(4, 8), torch.randn(8)
    run, card.refusal = scaling(x, w), "operation not permitted when stream is capturing"
    with pytest.warns(StridewiseWarning, match="without a CUDA graph.*not permitted") as caught:
        for _ in range(4):
            torch.testing.assert_close(run(x, w), x * w + 1)
    assert len(caught) == 1 and not card.replays and card.capture is None and card.stream.name == "default"


def test_inside_the_callers_capture_the_launches_are_the_callers(card):
    x, w = torch.randn(4, 8), torch.randn(8)
    run, theirs = scaling(x, w), cuda_graphs.cuda.CUDAGraph()
    for _ in range(3):
        run(x, w)
    with card.on_stream(Stream("theirs")):
        theirs.capture_begin("global")
        y = run(x, w)
        theirs.capture_end()
    x.normal_()
    theirs.replay()
    torch.testing.assert_close(y, x * w + 1)


def test_threads_share_a_graph(card):
    w, inputs = torch.randn(8), torch.randn(12, 4, 8)
    run = scaling(inputs[0], w)
    for _ in range(2):
        run(inputs[0], w)
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(torch.stack(list(pool.map(lambda x: run(x, w), inputs))), inputs * w + 1)
    assert card.replays == 12


def test_a_graph_goes_with_its_frozen_weights(card):
    replayed, x, weights = Replayed(lambda inputs, _: [inputs[0] + 1], "cpu", ()), torch.randn(3), WeightSet(())
    for _ in range(2):
        replayed([x], weights)
    assert len(card.graphs) == 1
    del weights
    gc.collect(0)
    assert not card.graphs


def test_a_graph_keeps_its_cublas_workspace_when_another_dies(card):
    def product(inputs, _):
        if card.stream not in card.workspaces:
            card.workspaces[card.stream] = torch.empty(1)
            if card.capture is not None:
                card.capture.pool.append(card.workspaces[card.stream])
        if card.capture is not None:
            used.append(weakref.ref(card.workspaces[card.stream]))
        return [inputs[0] + 1]

    for dying in (0, 1):
        used, replayed, weights = [], Replayed(product, "cpu", ()), [WeightSet(()), WeightSet(())]
        for number in (0, 0, 1, 1):
            replayed([torch.ones(3)], weights[number])
        del weights[dying]
        assert used[dying]() is None and used[1 - dying]() is not None
