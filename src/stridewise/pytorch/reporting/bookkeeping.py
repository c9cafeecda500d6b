"""What ATen may still do under `fallback=False`: make views, copy, allocate and draw random numbers."""

from typing import Any

import torch

from stridewise.compat.schemas import Operator, operator_name

_NAMES = frozenset({
    "clone", "copy", "copy_", "_to_copy", "lift_fresh_copy", "_unsafe_view", "_local_scalar_dense", "set_", "resize_",
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "scalar_tensor",
    "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full", "arange",
    "fill", "fill_", "zero", "zero_", "is_same_size", "_has_same_storage_numel", "_efficientzerotensor",
    "run_and_save_rng_state", "run_with_rng_state",
})  # fmt: skip
_NOT_ONLY_RANDOM = ("attention", "lstm", "gru", "rnn")


def draws_random_numbers(target: Any) -> bool:
    if isinstance(target, Operator):
        return torch.Tag.nondeterministic_seeded in target.tags
    return getattr(target, "__name__", "") in ("run_and_save_rng_state", "run_with_rng_state")


def is_bookkeeping(target: Any) -> bool:
    if not isinstance(target, Operator):  # Python's own operators are; control flow and kernels of torch's are not
        return not hasattr(target, "py_kernels") or target.__name__ in _NAMES
    name = operator_name(target).partition(".")[0]
    if draws_random_numbers(target):
        return not any(word in name for word in _NOT_ONLY_RANDOM)
    return (
        target.is_view
        or name in _NAMES
        or name.startswith(("sym_", "_assert", "profiler::", "prim::"))
        or torch.Tag.inplace_view in target.tags
    )
