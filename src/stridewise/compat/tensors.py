"""What tensors keep to themselves."""

import operator

import torch
from torch.autograd import profiler

version_of = operator.attrgetter("_version")
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]  # without the dispatcher


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values, as its strides say."""
    return tensor.layout is torch.strided and not (tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor())


def borrowed(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """An alias that does not keep the memory alive. `size` is the number of bytes that the tensor spans."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, size)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())


def is_orphan(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor uses the storage any more."""
    return torch._C._storage_Use_Count(storage._cdata) <= 1


def is_profiling() -> bool:
    return profiler._is_profiler_enabled
