"""Which of its kernels eager attention would take."""

import torch
from torch.nn.attention import SDPBackend


def takes_flash(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, grouped: bool
) -> bool:
    """Otherwise it multiplies the matrices out. The results' strides follow from this."""
    if q.ndim == k.ndim == v.ndim == 3:
        q, k, v = q[None], k[None], v[None]
        mask = mask[None] if mask is not None and mask.ndim == 3 else mask
    return torch._fused_sdp_choice(q, k, v, mask, 0.0, causal, enable_gqa=grouped) == SDPBackend.FLASH_ATTENTION.value
