"""Our operators on the samples and error inputs of the installed PyTorch's own database."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stridewise import functional
from stridewise.compat.opinfos import error_calls, sample_calls, torch_opinfos
from stridewise.testing.db import op_db
from stridewise.testing.db.entries import read
from stridewise.testing.db.movement import VIEWS
from stridewise.testing.db.selection.sorting import greatest
from stridewise.testing.native import Native
from stridewise.testing.opinfo import Database, OpInfo
from stridewise.testing.samples import ErrorInput, Make, Sample

# What a run of these entries checks unless it is told otherwise.
CHECKS = ("values", "strides", "inputs", "dtypes", "errors")

_PREFIX = "nn.functional."
_VIEWS = {*VIEWS, "as_strided", "view", "split_with_sizes"}
_ALIASES = {"view": "reshape", "split_with_sizes": "split", "matmul": "matmul.batched", "__getitem__": "index"}
# Variants of an offered operator that are another operator underneath.
_NOT_OFFERED = frozenset({
    *("max.reduction_with_dim", "min.reduction_with_dim", "norm.nuc"),
    *("round.decimals_0", "round.decimals_3", "round.decimals_neg_3"),
})  # fmt: skip


def _is_left_to_aten(name: str, sample: Sample) -> bool:
    """Attention's dropout, an embedding that rewrites its table, and indexing by a mask."""
    by_mask = name == "__getitem__" and any(index.dtype in (torch.bool, torch.uint8) for index in sample.tensors[1:])
    return by_mask or bool(sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm"))


def _samples(theirs: Any, make: Make) -> list[Sample]:
    samples = (Sample(*args, **kwargs) for args, kwargs in sample_calls(theirs, make.device, make.dtype))
    return [sample for sample in samples if not _is_left_to_aten(theirs.name, sample)]


def _error_inputs(theirs: Any, make: Make) -> list[ErrorInput]:
    if make.dtype is not torch.float32:  # they have dtypes of their own, so once is enough
        return []
    return [ErrorInput(Sample(*args, **kwargs), kind) for (args, kwargs), kind in error_calls(theirs, make.device)]


def _entry(name: str, op: Native, ref: Callable[..., Any], theirs: Any, ours: OpInfo) -> OpInfo:
    return OpInfo(
        name,
        op,
        ref,
        samples=partial(_samples, theirs),
        error_inputs=partial(_error_inputs, theirs),
        dtypes=[dtype for dtype in ours.dtypes_on("cpu") if dtype.is_floating_point] or ours.dtypes,
        mutates=ours.mutates,
        finite=ours.finite,
        constant=ours.constant,
        skips=[mark for mark in ours.skips if mark.devices],
    )


def _build() -> Database:
    offered, entries = {info.name: info for info in op_db}, Database()
    for full_name, theirs in torch_opinfos().items():
        name, base = full_name.removeprefix(_PREFIX), theirs.name.removeprefix(_PREFIX)
        ours = offered.get(_ALIASES.get(base, base))
        if ours is None or not isinstance(ours.op, Native) or name in _NOT_OFFERED:
            continue
        # The partial views reach outside their input, into a storage that a computed copy would not have.
        function = read(theirs.op) if base in _VIEWS and name != "as_strided.partial_views" else theirs.op
        if base == "topk":
            function = greatest
        if base in functional.__all__:
            entries.append(_entry(name, Native(getattr(functional, base)), function, theirs, ours))
            name += ".compiled"
        entries.append(_entry(name, Native(function, captured=True), function, theirs, ours))
    return entries


pytorch_db = _build()
