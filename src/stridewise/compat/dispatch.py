"""What stands between a call of a torch operator and its kernel."""

import functools

import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

_TRACERS = tuple(getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL"))
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
weight_norm = torch._weight_norm


def is_tracing() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or a fake mode is recording the operators that run."""
    if torch._C._len_torch_dispatch_stack() and any(torch._C._get_dispatch_mode(key) for key in _TRACERS):
        return True
    return torch._C._is_tracing()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def has_autocast_rule(name: str, device_type: str) -> bool:
    """Whether autocast converts the arguments of an ATen operator such as "avg_pool3d"."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device_type.upper()}")


def takes_flash(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, grouped: bool
) -> bool:
    """If not, eager attention multiplies the matrices out. The results' strides follow from this."""
    if q.ndim == k.ndim == v.ndim == 3:
        q, k, v = q[None], k[None], v[None]
        mask = mask[None] if mask is not None and mask.ndim == 3 else mask
    return torch._fused_sdp_choice(q, k, v, mask, 0.0, causal, enable_gqa=grouped) == SDPBackend.FLASH_ATTENTION.value
