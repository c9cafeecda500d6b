"""Runs a function through the backend without Dynamo, which is several times quicker."""

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import stridewise as sw
from stridewise.pytorch.backend import compile_aten_graph


def traced(function, *args):
    with enable_python_dispatcher():  # as under AOTAutograd
        return make_fx(torch.func.functionalize(lambda *a: tree_leaves(function(*a))), tracing_mode="fake")(*args)


def compiled(function, *args):
    """The results, from our own kernels alone."""
    return compile_aten_graph(traced(function, *args), sw.Policy(fallback=False))(list(args))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
