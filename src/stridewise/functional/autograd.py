"""Puts an executed operator on autograd's tape."""

from collections.abc import Sequence
from typing import Any

import torch

from stridewise.functional.execute import Target, execute
from stridewise.functional.gradients import GRADIENTS, Shaped
from stridewise.planning.policy import current, use


def needs_grad(*args: Any) -> bool:
    return torch.is_grad_enabled() and any([isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args])


def call(target: Target, *args: Any) -> Sequence[torch.Tensor]:
    """`execute`, with gradients for the first result."""
    return _Recorded.apply(target, *args) if needs_grad(*args) else execute(target, *args)


class _Recorded(torch.autograd.Function):
    """Saves the tensor arguments and every result but the first, which the caller may then overwrite, as in eager."""

    @staticmethod
    def forward(ctx: Any, target: Target, *args: Any) -> tuple[torch.Tensor, ...]:
        first, *rest = execute(target, *args)
        ctx.rule, ctx.policy = GRADIENTS[target], current()
        ctx.positions = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) and ctx.rule.reads_inputs]
        ctx.args = [Shaped(arg.shape) if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.save_for_backward(*[args[position] for position in ctx.positions], *rest)
        ctx.mark_non_differentiable(*rest)
        ctx.set_materialize_grads(False)
        return first, *rest

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor | None, ...]:
        args, saved, needed = list(ctx.args), ctx.saved_tensors, ctx.needs_input_grad[1:]
        for position, tensor in zip(ctx.positions, saved, strict=False):
            args[position] = tensor
        grads: Sequence[torch.Tensor | None] = ()
        if grad is not None:
            with use(ctx.policy), torch.autocast(grad.device.type, enabled=False):
                grads = ctx.rule(grad, needed, saved[len(ctx.positions) :], args)
        return None, *[grads[i] if wanted and i < len(grads) else None for i, wanted in enumerate(needed)]
