"""What `torch.compile(...).aot_compile` asks of a backend. Older torches lack it, so it is imported when it is used."""

import copy
import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch import config

_CACHE_SETTINGS = ("force_autograd_cache", "bundled_autograd_cache", "strict_autograd_cache")


def is_ahead_of_time() -> bool:
    return getattr(config, "force_autograd_cache", False) and config.bundled_autograd_cache


def _types() -> Any:
    return importlib.import_module("torch._dynamo.aot_compile_types")


def declare_storable(kind: type) -> None:
    """`kind` has the class methods `serialize_compile_artifacts` and `deserialize_compile_artifacts`."""
    _types().SerializableCallable.register(kind)


def without_autograd_cache() -> AbstractContextManager[Any]:
    """`aot_compile` turns on a cache of AOTAutograd's that holds only what Inductor makes."""
    return config.patch(dict.fromkeys(_CACHE_SETTINGS, False))


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """One of Dynamo's graphs with its subgraphs, without what Dynamo has noted on them."""
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in result.graph.nodes:
        node.meta = {}
    for name, child in result.named_children():
        setattr(result, name, copied(child) if isinstance(child, fx.GraphModule) else child)
    return result


def dumps(module: fx.GraphModule) -> bytes:
    kind = _types().GraphModuleSerializableCallable
    return kind.serialize_compile_artifacts(kind(module))


def loads(data: bytes) -> torch.nn.Module:
    return _types().GraphModuleSerializableCallable.deserialize_compile_artifacts(data).graph_module


def inductor_binary_count() -> int:
    """How many compiled kernels Inductor's disk cache holds. A call that adds none found the cache warm.

    Inductor's own hit counters cannot tell: a frozen graph bypasses the graph cache, yet reuses its binaries.
    """
    from torch._inductor.runtime.runtime_utils import cache_dir

    return sum(path.suffix in (".so", ".cubin") for path in Path(cache_dir()).rglob("*"))
