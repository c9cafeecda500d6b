"""The operators whose CUDA kernels lay out their results otherwise than the CPU's.

The others allocate in code that devices share: TensorIterator, a structured kernel's meta function, or a composite.
Convolution differs by its back end, and type promotion by making no copy, which their own rules know.
"""

import functools

import torch

from stridewise.layout import Format, Layout, contiguous, in_format, is_channels_last, preserve, suggested_format
from stridewise.pytorch.eager_layout.table import Call, all_contiguous, rule

on_cuda = functools.partial(rule, device="cuda")
_CUDNN_BATCH = {True: 880_801, False: 65_535}  # the largest batch that torch gives its batch norm, by `training`

on_cuda(
    "roll channel_shuffle pixel_shuffle pixel_unshuffle native_group_norm native_group_norm_backward "
    "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d "
    "reflection_pad2d_backward reflection_pad3d_backward replication_pad2d_backward replication_pad3d_backward"
)(all_contiguous)


@on_cuda("log_sigmoid_forward")
def _log_sigmoid(call: Call) -> list[Layout]:
    return [preserve(call[0].layout)]


@on_cuda("native_dropout")
def _dropout(call: Call) -> Layout:
    return preserve(call[0].layout)


@on_cuda("native_dropout_backward batch_norm_elemt")
def _follow_first(call: Call) -> Layout:
    return suggested_format(call[0].layout)(call.shape)


@on_cuda("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(call: Call) -> Layout:
    """A contiguous tensor, restrided only if that moves an element."""
    plain = contiguous(call.shape)
    return plain if is_channels_last(plain) else suggested_format(call[1].layout)(call.shape)


def _is_cudnns(call: Call, training: bool) -> bool:
    """Whether eager's batch norm runs on cuDNN. Capture spells that one as ATen's own."""
    input, weight = call["input"], call["weight"]
    return (
        torch.backends.cudnn.enabled
        and weight is not None
        and (input.dtype, weight.dtype)
        in ((torch.float16, torch.float32), (torch.float32, torch.float32), (torch.float64, torch.float64))
        and input.layout.ndim >= 3
        and input.layout.shape[0] <= _CUDNN_BATCH[training]
    )


@on_cuda(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional"
)
def _batch_norm(call: Call) -> list[Layout]:
    input = call["input"].layout
    if call["bias"] is not None and _is_cudnns(call, bool(call["training"])):
        return [suggested_format(in_format(input, suggested_format(input)))(input.shape)]
    return [preserve(input)]


@on_cuda("native_batch_norm_backward")
def _batch_norm_backward(call: Call) -> list[Layout]:
    input = call["input"].layout
    follows = call["train"] and (_is_cudnns(call, True) or is_channels_last(input))
    return [(suggested_format(input) if follows else Format.CONTIGUOUS)(input.shape)]
