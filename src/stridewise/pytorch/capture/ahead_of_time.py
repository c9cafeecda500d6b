"""`torch.compile(...).aot_compile`. What torch stores for us is Dynamo's graph, which is compiled again when loaded."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from stridewise.compat import stored_graphs
from stridewise.errors import FormatError

FORMAT_VERSION = 1
Backend = Callable[..., Callable[..., Any]]


class Storable:
    """A compiled graph, with what it takes to compile it in another process."""

    def __init__(self, run: Callable[..., Any], graph: Any, backend: Backend, settings: dict[str, Any]) -> None:
        self._run, self._graph, self._backend, self._settings = run, graph, backend, settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Storable") -> bytes:
        return pickle.dumps((FORMAT_VERSION, stored_graphs.dumps(fn._graph), fn._backend, fn._settings))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Storable":
        version, *parts = pickle.loads(data)
        if version != FORMAT_VERSION:
            raise FormatError(f"the function was stored in format {version}, but this release reads {FORMAT_VERSION}")
        stored, backend, settings = parts
        graph = stored_graphs.loads(stored)
        return cls(torch.compile(graph, backend=backend, **settings), graph, backend, settings)


def storable(backend: Backend) -> Backend:
    """Decorates the backend."""

    @functools.wraps(backend)
    def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        if not stored_graphs.is_ahead_of_time():
            return backend(module, example_inputs, **settings)
        stored_graphs.declare_storable(Storable)
        graph = stored_graphs.copied(module)  # before the backend rewrites it
        with stored_graphs.without_autograd_cache():
            return Storable(backend(module, example_inputs, **settings), graph, compile_graph, settings)

    return compile_graph
