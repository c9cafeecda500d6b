"""What every function does first: check its tensors as torch would, and decide whether the call is ours to run."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from stridewise.compat.dispatch import has_autocast_rule, is_any_autocast_enabled, is_tracing, is_transforming
from stridewise.compat.tensors import is_plain
from stridewise.errors import ArgumentTypeError, NoPlanError, ShapeError
from stridewise.planning.policy import current

FLOATS = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_torchs(name: str, input: Any, *others: Any, required: int = 0, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    """Whether torch's own function must take the call: to trace it, or because we have no kernel for its tensors.

    Of the other tensors, those after the first `required` may be None.
    """
    if torch.compiler.is_compiling() or is_tracing():
        return True
    reason = "torch.func or forward-mode differentiation is active" if is_transforming() else None
    for tensor in (input, *others[:required], *[other for other in others[required:] if other is not None]):
        if type(tensor) not in _ORDINARY:
            if not torch.overrides.is_tensor_like(tensor):
                raise ArgumentTypeError(f"{name}: expected a tensor, but got {type(tensor).__name__}")
            if not isinstance(tensor, torch.Tensor) or tensor.untyped_storage().device.type == "meta":
                return True  # a proxy or a fake tensor: nothing is computed
            reason = f"{type(tensor).__name__} is a tensor subclass"
        elif not (tensor.is_cpu or tensor.is_cuda):
            if tensor.is_meta:
                return True
            reason = f"no engine runs on {tensor.device.type}"
        elif not is_plain(tensor):
            reason = "a tensor is sparse, nested or lazily negated"
    if reason is None and input.dtype not in dtypes:
        reason = f"stridewise has no {input.dtype} kernel for this operator"
    if reason is not None:
        allow_fallback(name, reason)
    return reason is not None


def allow_fallback(name: str, reason: str) -> None:
    if not current().fallback:
        raise NoPlanError(f"{name} would run on ATen, but the policy has fallback=False: {reason}")


def autocast(name: str, *tensors: Any, lower: bool = False) -> Sequence[Any]:
    """The tensors as autocast hands them to the ATen operator `name`: in float32, or with `lower` in its own type."""
    if not is_any_autocast_enabled():
        return tensors
    device = tensors[0].device.type
    if not (torch.is_autocast_enabled(device) and has_autocast_rule(name, device)):
        return tensors
    dtype = torch.get_autocast_dtype(device) if lower else torch.float32
    return [x.to(dtype) if x is not None and x.dtype in FLOATS - {torch.float64} else x for x in tensors]


def is_batched(name: str, input: torch.Tensor, rank: int) -> bool:
    """Whether an input with `rank` spatial dimensions has a batch dimension."""
    if input.ndim - rank not in (1, 2):
        raise ShapeError(
            f"{name}: expected a {rank + 1}-D (unbatched) or {rank + 2}-D (batched) input, but got {list(input.shape)}"
        )
    return input.ndim == rank + 2
