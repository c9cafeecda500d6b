"""Convolutions and their gradients on cuDNN: each of its engine configurations is a candidate, under each recipe."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from stridewise import layout
from stridewise.compat.cuda import CUDNN_FRONTEND
from stridewise.engines.arrays import Array
from stridewise.engines.cuda.cudnn.recipes import Pattern, Recipe, as_convolution, recipes
from stridewise.engines.cuda.device import cudnn_version, device_of, frontend_version, has_extra
from stridewise.engines.cuda.triton.builder import (
    AFTER_ATEN,
    SCALAR_FLOPS,
    TENSOR_FLOPS,
    Builder,
    load,
    require_elements,
    traffic,
)
from stridewise.engines.cuda.triton.language import Action
from stridewise.engines.cuda.triton.pointwise import pointwise
from stridewise.engines.procedure import Host, Ref
from stridewise.engines.protocol import API_VERSION, Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, ConvDgrad, ConvWgrad, Linear, Pointwise
from stridewise.ir.types import DType, TensorType

if TYPE_CHECKING:
    from stridewise.engines.cuda.cudnn._library import Config

_TENSOR_ALIGNMENT = 16  # what cudnn-frontend declares for every tensor
_WORKSPACE_ALIGNMENT = 256  # what cudaMalloc would give
_RANK_PENALTY = 0.1  # for each place down cuDNN's list, so that a tuner with a limit reaches both recipes


def realigned(b: Builder, action: Action, tensors: Sequence[TensorType]) -> Action:
    """An action on dense tensors, the last of which it writes, made to take them at any address.

    Only a view into the middle of a caller's tensor is ever misaligned. It goes through a copy in torch's memory.
    """

    @functools.cache
    def copier(index: int) -> Action:
        dense, dtype = layout.contiguous((tensors[index].numel,)), tensors[index].dtype
        source, destination = (Array(Ref(None, name), dense, dtype) for name in range(2))
        return load(pointwise(b, Pointwise.copy(dtype), [source], [destination]), b.device)

    def run(addresses: list[int]) -> None:
        odd = [index for index in range(len(tensors)) if addresses[index] % _TENSOR_ALIGNMENT]
        if not odd:
            return action(addresses)
        last, moved, copies = len(tensors) - 1, list(addresses), []
        for index in odd:
            size = tensors[index].numel * tensors[index].dtype.size
            copies.append(torch.empty(size, dtype=torch.uint8, device=b.problem.device))
            moved[index] = copies[-1].data_ptr()
            if index != last:
                copier(index)([addresses[index], moved[index]])
        action(moved)
        if last in odd:
            copier(last)([moved[last], addresses[last]])

    return run


def _build(problem: Problem, recipe: Recipe, config: "Config") -> Host:
    from stridewise.engines.cuda.cudnn import _library

    builder = Builder(problem)
    plan = _library.Plan(recipe.pattern, config, builder.device)

    def execute(addresses: list[int]) -> None:
        workspace = addresses.pop() if plan.workspace_size else 0
        plan.execute(addresses, workspace + -workspace % _WORKSPACE_ALIGNMENT)

    def convolve(b: Builder, arrays: Sequence[Array]) -> None:
        refs = [array.ref for array in arrays]
        if plan.workspace_size:
            refs.append(b.temp(layout.contiguous((plan.workspace_size + _WORKSPACE_ALIGNMENT,)), DType.uint8).ref)
        b.add(realigned(b, execute, recipe.pattern.tensors), refs)

    recipe.add(builder, convolve)
    return builder.finish()


def _rate(pattern: Pattern, config: "Config") -> float:
    """Flops in a second. A depthwise convolution is too narrow for tensor cores, whatever the notes say."""
    op = pattern.op
    if op.groups > 1 and op.groups == pattern.a.shape[1]:
        return SCALAR_FLOPS / (8 if pattern.bias else 5)  # the special depthwise kernels have no epilogue
    return TENSOR_FLOPS if "tensor_core" in config.notes else SCALAR_FLOPS


@register
class Cudnn:
    name = "cudnn"
    api_version = API_VERSION
    ops = (Conv, ConvDgrad, ConvWgrad, Linear)

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cuda",) if has_extra() else ()

    @property
    def version(self) -> str:
        """cuDNN's, which numbers its engines and knobs."""
        number = cudnn_version() if has_extra() else 0
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        if not frontend_version().startswith(f"{CUDNN_FRONTEND}."):
            raise Declined(f"it needs nvidia-cudnn-frontend {CUDNN_FRONTEND}, and {frontend_version()} is installed")
        from stridewise.engines.cuda.cudnn import _library

        require_elements(problem)
        if isinstance(problem.anchor, Linear):  # cuBLAS, through ATen, is made for these; a tuner may find otherwise
            return [replace(candidate, **AFTER_ATEN) for candidate in self.offer(as_convolution(problem))]
        found, reason = [], None
        for recipe in recipes(problem):
            try:
                configs = _library.configs(recipe.pattern, device_of(problem.device))
            except Declined as declined:
                reason = declined
                continue
            seconds = 0.0
            for rank, config in enumerate(configs):  # the costs keep cuDNN's order
                seconds = max(seconds, problem.flops / _rate(recipe.pattern, config))
                cost = (traffic(problem) + recipe.overhead + seconds) * (1 + _RANK_PENALTY * rank)
                knobs: dict[str, int | str] = {"fusion": recipe.fusion, "id": config.engine, **dict(config.knobs)}
                build = functools.partial(_build, problem, recipe, config)
                found.append(Candidate(build, knobs, cost, config.notes | recipe.notes, general=config.fallback))
        if reason and not found:
            raise reason
        return found
