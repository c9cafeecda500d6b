"""Runs a net compiled and in eager, and says how they differ: values, strides, gradients and aliasing."""

import contextlib
import functools
import itertools
import os
import warnings
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch

from stridewise.testing.compare import TOLERANCES, norm, significant_strides

_SHAKES, _MARGIN = 12, 4


class Run(NamedTuple):
    tensors: dict  # by name
    aliases: list  # the pairs of names that share memory


def observe(net, module, run=None, dtype=None):
    """Every call's outputs and gradients, and at the end the buffers. All are read last, in case one is overwritten."""
    tensors, aliases = {}, []
    for call, x in enumerate(net.inputs(dtype)):
        torch.manual_seed(call)
        x.requires_grad_(net.train)
        with torch.set_grad_enabled(net.train), torch.autocast("cpu", enabled=net.autocast and dtype is None):
            outputs = dict(zip(net.outputs, (module if run is None else run)(x), strict=True))
        tensors |= {f"output {name} of call {call}": y for name, y in outputs.items()}
        pairs = itertools.combinations({"x": x, **outputs}.items(), 2)
        aliases += [(call, m, n) for (m, a), (n, b) in pairs if a.untyped_storage() is b.untyped_storage()]
        generator = torch.Generator().manual_seed(call)
        followed = [y for y in outputs.values() if y.requires_grad]
        seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in followed]
        # AOTAutograd gives a gradient its output's format before any backend sees it. So eager starts from that too.
        seeds = [torch.empty_like(y).copy_(seed) for y, seed in zip(followed, seeds, strict=True)]
        leaves = {"x": x, **dict(module.named_parameters())}
        gradients = torch.autograd.grad(followed, list(leaves.values()), seeds, allow_unused=True) if followed else ()
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=False):
            tensors[f"gradient of {name} in call {call}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return Run(tensors | {f"buffer {name}": buffer for name, buffer in module.named_buffers()}, aliases)


def _precision(net):
    return torch.bfloat16 if net.autocast else net.dtype


def _shaken(net, seed):
    """The float64 run, with rounding errors of the net's precision added to each result and each gradient."""
    generator, eps = torch.Generator().manual_seed(seed), torch.finfo(_precision(net)).eps

    def noise(y):
        return eps * torch.randn(y.shape, generator=generator) * (y.abs() + y.square().mean().sqrt()) * (y != 0)

    def watch(y):
        if 0 not in y.stride():
            y.data += noise(y.data)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient if gradient is None else gradient + noise(gradient))
        return y

    plain = replace(net, checkpointed=False)
    return observe(plain, plain.module(watch).double(), dtype=torch.float64).tensors


def _with_plain_gradient(y):
    """ATen's instance norm may misread a gradient that has its channels innermost."""
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient if gradient is None else gradient.contiguous())
    return y


def _eagers_error(net, exact):
    """A float64 net has no better reference than eager, so eager's error is taken from float32, and scaled."""
    single = observe(net, net.module().float(), dtype=torch.float32).tensors
    scale = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
    return {name: (y.detach().double() - exact[name].detach().double()) * scale for name, y in single.items()}


def _values(net, got, eager):
    """A result may be as far from float64 as the promise allows, or as eager and other rounding errors take it."""
    exact = observe(net, net.module(_with_plain_gradient).double(), dtype=torch.float64).tensors
    shaken = functools.cache(lambda seed: _shaken(net, seed))
    for name, y in got.items():
        y, theirs, wanted = y.detach().double(), eager[name].detach().double(), exact[name].detach().double()
        finite = theirs.isfinite() & wanted.isfinite()
        if not y[finite].isfinite().all():
            return f"values: {name} is not finite where eager's is"
        error, size = norm((y - wanted)[finite]), norm(wanted[finite])
        if net.dtype is torch.float64 and max(error, size) < 1e-12:
            continue  # rounding in place of 0, on either side: the gradients of a norm of one element
        if error <= TOLERANCES[_precision(net)] * size or torch.equal(y[finite], theirs[finite]):
            continue
        own = _eagers_error(net, exact)[name] if net.dtype is torch.float64 else theirs - wanted
        others = itertools.chain([own], (shaken(seed)[name] - wanted for seed in range(_SHAKES)))
        if not any(error <= _MARGIN * norm(other[finite]) for other in others):
            return f"values: {name} is off by {error:.1e} in {size:.1e}"
    return None


def _difference(net, eager, backend):
    torch.compiler.reset()
    module = net.module()
    try:
        got = observe(net, module, torch.compile(module, backend=backend, dynamic=net.dynamic))
    except Exception as error:
        return f"raises {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if got.tensors.keys() != eager.tensors.keys():
        return "gradients: only one has them"
    for name, y in got.tensors.items():
        wanted = eager.tensors[name]
        if (y.shape, y.dtype, y.requires_grad) != (wanted.shape, wanted.dtype, wanted.requires_grad):
            return (
                f"form: {name} is {y.dtype}{list(y.shape)}, not {wanted.dtype}{list(wanted.shape)}, or not on the tape"
            )
    for name, y in got.tensors.items():
        # Of a gradient, AOTAutograd itself changes the strides that move no element.
        read = torch.Tensor.stride if name.startswith("output") else significant_strides
        if name.startswith(("output", "gradient of x")) and read(y) != read(eager.tensors[name]):
            return f"strides: {name}, {list(y.shape)}, has {y.stride()}, not {eager.tensors[name].stride()}"
    if got.aliases != eager.aliases:
        return f"aliasing: {got.aliases}, not {eager.aliases}"
    return _values(net, got.tensors, eager.tensors)


@contextlib.contextmanager
def _settings(net):
    threads = torch.get_num_threads()
    torch.set_num_threads(net.threads)
    try:
        with mock.patch.dict(os.environ, {"STRIDEWISE_TARGET": net.target} if net.target else {}):
            with warnings.catch_warnings(action="ignore"):
                yield
    finally:
        torch.set_num_threads(threads)


class Shared(Exception):
    """`aot_eager` differs from eager in the same way, so torch's capture is to blame."""


class Invalid(Exception):
    """Eager itself refuses the net, as when a write in place spoils what the backward pass needs."""


def kind(difference):
    return difference and difference.partition(":")[0]


def difference(net, backend="stridewise"):
    """The first difference from eager, or None."""
    with _settings(net):
        try:
            eager = observe(net, net.module())
        except (RuntimeError, ValueError, IndexError) as error:
            raise Invalid(str(error)) from error
        found = _difference(net, eager, backend)
        if found and kind(found) == kind(_difference(net, eager, "aot_eager")):
            raise Shared(found)
        return found


def shrunk(net, found):
    """A smaller and plainer net with a difference of the same kind."""

    def fails(candidate):
        with contextlib.suppress(Invalid, Shared):
            return kind(difference(candidate)) == kind(found)

    for index in reversed(range(len(net.lines))):
        if fails(candidate := net.without(net.lines[index])):
            net = candidate
    plain = {"shapes": net.shapes[:1], "dynamic": None, "layout": "given", "dtype": torch.float32, "target": ""}
    plain |= dict.fromkeys(("autocast", "checkpointed", "train", "channels_last_weights"), False)
    for name, value in plain.items():
        if getattr(net, name) != value and fails(candidate := replace(net, **{name: value})):
            net = candidate
    return net
