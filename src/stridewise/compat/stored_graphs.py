"""What `torch.compile(...).aot_compile` asks of a backend."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable, SerializableCallable
from torch._functorch import config

__all__ = ["SerializableCallable", "copied", "dumps", "is_ahead_of_time", "loads", "without_autograd_cache"]

_CACHE_SETTINGS = ("force_autograd_cache", "bundled_autograd_cache", "strict_autograd_cache")


def is_ahead_of_time() -> bool:
    return config.force_autograd_cache and config.bundled_autograd_cache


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
    return GraphModuleSerializableCallable.serialize_compile_artifacts(GraphModuleSerializableCallable(module))


def loads(data: bytes) -> torch.nn.Module:
    return GraphModuleSerializableCallable.deserialize_compile_artifacts(data).graph_module
