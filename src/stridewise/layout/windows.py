"""The layouts of convolutions, by the back end that runs them, and of pools on a CPU."""

from collections.abc import Sequence
from enum import Enum

from stridewise.errors import ArgumentError, ShapeError
from stridewise.layout.core import (
    Format,
    Layout,
    channels_last,
    contiguous,
    in_format,
    is_channels_last,
    is_contiguous,
    suggested_format,
)
from stridewise.layout.rules import cat, elementwise, preserve
from stridewise.layout.symbolic import Size, Sizes, known, same
from stridewise.layout.views import reshape, squeeze, unsqueeze

PerAxis = int | Sequence[int]


class Backend(Enum):
    """The code that eager runs a convolution on. It decides the layout in 3-D, and on size-1 dimensions."""

    ONEDNN = "onednn"  # most float32 convolutions, and half types where the CPU has instructions for them
    NATIVE = "native"  # float64, small float32 problems, and everything on a build without oneDNN
    NNPACK = "nnpack"  # large float32 batches on a build without oneDNN
    CUDNN = "cudnn"  # most convolutions on a GPU
    CUDA = "cuda"  # on a GPU: float64, an output padding as large as the stride, and everything with cuDNN disabled


_WHOLE = (Backend.ONEDNN, Backend.CUDNN)  # these take all groups in one call


def _per_axis(operator: str, name: str, value: PerAxis, dims: int, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, dims) or any(known(v < least) for v in values):
        raise ShapeError(f"{operator}: {name} must be 1 or {dims} integers of at least {least}, but got {value}")
    return values * (dims // len(values))


def _joint_format(input: Layout, weight: Layout, backend: Backend) -> Format:
    if backend in (Backend.NNPACK, Backend.CUDA) or (backend is Backend.NATIVE and input.ndim == 5):
        return Format.CONTIGUOUS
    either = Format.CHANNELS_LAST in (suggested_format(input), suggested_format(weight))
    return Format.CHANNELS_LAST if either else Format.CONTIGUOUS


def _resized(layout: Layout, dim: int, size: Size) -> Layout:
    return Layout((*layout.shape[:dim], size, *layout.shape[dim + 1 :]), layout.strides)


def _prepared(input: Layout, weight: Layout, groups: int, backend: Backend) -> tuple[Layout, Layout]:
    """The operands as the kernel gets them. It reads the format again, and size-1 dimensions can change the answer."""
    first = _joint_format(input, weight, backend)
    input, weight = in_format(input, first), weight if backend is Backend.CUDNN else in_format(weight, first)
    if groups > 1 and backend not in _WHOLE:
        input = in_format(_resized(input, 1, input.shape[1] // groups), suggested_format(input))
        weight = in_format(_resized(weight, 0, weight.shape[0] // groups), suggested_format(weight))
    return input, weight


def _assembled(shape: Sizes, memory_format: Format, dim: int, groups: int, backend: Backend) -> Layout:
    """A result that some back ends compute group by group and concatenate along `dim`."""
    if groups == 1 or backend in _WHOLE:
        return memory_format(shape)
    return cat([memory_format((*shape[:dim], shape[dim] // groups, *shape[dim + 1 :]))] * groups, dim)


def _has_no_images(input: Layout) -> bool:
    return known(input.shape[0] == 0) or known(input.shape[1] == 0)


def _as_2d(input: Layout, weight: Layout) -> tuple[Layout, Layout]:
    return unsqueeze(in_format(input, Format.CONTIGUOUS), 2), unsqueeze(weight, 2)


def convolution_into(input: Layout, weight: Layout, shape: Sizes, groups: int, backend: Backend) -> Layout:
    """`convolution` for a caller that has checked the operands and knows the result's shape."""
    if input.ndim == 3:
        return squeeze(convolution_into(*_as_2d(input, weight), (*shape[:2], 1, shape[2]), groups, backend), 2)
    if _has_no_images(input):
        return reshape(elementwise(input, Layout((), ())), shape) if known(input.shape[1] != 0) else contiguous(shape)
    return _assembled(shape, _joint_format(*_prepared(input, weight, groups, backend), backend), 1, groups, backend)


def convolution(
    input: Layout,
    weight: Layout,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    backend: Backend = Backend.ONEDNN,
) -> Layout:
    """A batched convolution in 1 to 3 dimensions. Broadly, it is channels last if either operand suggests that."""
    operands = f"input {list(input.shape)} and weight {list(weight.shape)}"
    if input.ndim != weight.ndim or not 3 <= input.ndim <= 5:
        raise ShapeError(f"convolution: {operands} must both have rank 3, 4 or 5")
    if groups < 1 or known(weight.shape[0] % groups != 0):
        raise ShapeError(f"convolution: weight {list(weight.shape)} cannot be split into {groups} groups")
    channels = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = channels if transposed else channels[::-1]
    if known(input.shape[1] != inputs):
        raise ShapeError(f"convolution: {operands} differ in input channels: {input.shape[1]} and {inputs}")
    dims = input.ndim - 2
    axes = zip(
        input.shape[2:],
        weight.shape[2:],
        _per_axis("convolution", "stride", stride, dims, 1),
        _per_axis("convolution", "padding", padding, dims, 0),
        _per_axis("convolution", "dilation", dilation, dims, 1),
        _per_axis("convolution", "output_padding", output_padding, dims, 0),
        strict=True,
    )
    sizes = [
        (n - 1) * s - 2 * p + d * (k - 1) + extra + 1 if transposed else (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, s, p, d, extra in axes
    ]
    if any(known(size < 1) for size in sizes) and not _has_no_images(input):
        raise ShapeError(f"convolution: {operands} give an output of size {sizes}")
    shape = (input.shape[0], 0 if known(inputs == 0) else outputs, *sizes)
    return convolution_into(input, weight, shape, groups, backend)


def convolution_gradients(
    input: Layout,
    weight: Layout,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    backend: Backend = Backend.ONEDNN,
) -> tuple[Layout, Layout]:
    """The gradients of a convolution with respect to its input and its weight."""
    dilated = max(_per_axis("convolution", "dilation", dilation, input.ndim - 2, 1)) > 1
    if input.ndim == 3:
        flat = convolution_gradients(
            *_as_2d(input, weight), 1 + dilated, groups, transposed=transposed, backend=backend
        )
        return squeeze(flat[0], 2), squeeze(flat[1], 2)
    if _has_no_images(input):
        return preserve(input), preserve(weight)
    kernel_input, kernel_weight = _prepared(input, weight, groups, backend)
    if backend is Backend.NNPACK:  # it has no backward pass of its own
        backend = Backend.NATIVE
    input_format = weight_format = _joint_format(kernel_input, kernel_weight, backend)
    if backend is Backend.NATIVE and input.ndim == 4 and (transposed or not dilated):
        weight_format = suggested_format(in_format(kernel_weight, input_format) if transposed else kernel_weight)
    return (
        _assembled(input.shape, input_format, 1, groups, backend),
        _assembled(weight.shape, weight_format, 0, groups, backend),
    )


def pooling(input: Layout, size: Sequence[Size], kind: str = "max") -> Layout:
    """A pool whose output has the spatial `size`. `kind` is "max", "avg", "adaptive_max" or "adaptive_avg".

    Eager runs a 1-D max pool that returns indices, or is differentiated, as a 2-D pool of height 1.
    """
    if kind not in ("max", "avg", "adaptive_max", "adaptive_avg"):
        raise ArgumentError(f"pooling: kind must be max, avg, adaptive_max or adaptive_avg, but got {kind!r}")
    dims = len(size)
    if not 1 <= dims <= 3 or input.ndim - dims not in (1, 2):
        raise ShapeError(f"pooling: input {list(input.shape)} cannot be pooled to size {list(size)}")
    shape = (*input.shape[:-dims], *size)
    if dims == 1:
        return contiguous(shape) if kind == "max" else squeeze(pooling(unsqueeze(input, -2), (1, *size), kind), -2)
    is_mean = kind == "adaptive_avg" and same(tuple(size), (1,) * dims)
    if dims == 3 and kind != "max" and not is_mean:
        return contiguous(shape)
    if input.ndim == dims + 1:
        batched = unsqueeze(input, 0)
        if dims == 3 and kind == "max" and is_channels_last(batched) and not is_contiguous(batched):
            return squeeze(channels_last((1, *shape)), 0)
        return contiguous(shape)
    return suggested_format(input)(shape)
