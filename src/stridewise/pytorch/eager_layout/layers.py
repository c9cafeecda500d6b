"""Pools, norms, padding, resampling, reductions and matrix products."""

from stridewise.layout import (
    Format,
    Layout,
    cat,
    contiguous,
    elementwise,
    in_format,
    is_channels_last,
    is_contiguous,
    is_empty,
    pooling,
    preserve,
    reshape,
    slice,
    suggested_format,
    unsqueeze,
)
from stridewise.pytorch.eager_layout.table import Call, all_contiguous, rule

rule(
    "mm addmm bmm baddbmm mean sum amax amin var std var_mean max min argmax argmin any all linalg_vector_norm cumsum "
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm "
    "native_layer_norm_backward reflection_pad1d replication_pad1d reflection_pad1d_backward "
    "replication_pad1d_backward "
    "upsample_nearest1d_backward upsample_nearest3d_backward _upsample_nearest_exact1d_backward "
    "_upsample_nearest_exact3d_backward upsample_linear1d_backward upsample_bicubic2d_backward "
    "avg_pool3d adaptive_max_pool3d _adaptive_avg_pool3d avg_pool3d_backward adaptive_max_pool3d_backward "
    "_adaptive_avg_pool3d_backward repeat index_select slice_backward select_backward glu_backward "
    "mse_loss_backward huber_loss_backward smooth_l1_loss_backward"
)(all_contiguous)


@rule("max_pool3d_with_indices")
def _max_pool3d(call: Call) -> Layout:
    return pooling(call[0].layout, call.shape[-3:], "max")


@rule("max_pool2d_with_indices avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d")
def _pool2d(call: Call) -> Layout:
    return pooling(call[0].layout, call.shape[-2:], "avg")  # the kinds agree in 2-D


@rule("max_pool3d_with_indices_backward")
def _max_pool3d_backward(call: Call) -> Layout | list[Layout]:
    return _follow_second(call) if len(call.shape) == 5 else _max_pool3d(call)


@rule(
    "native_group_norm pixel_shuffle reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_nearest2d_backward _upsample_nearest_exact2d_backward "
    "upsample_bilinear2d_backward upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward "
    "_upsample_bicubic2d_aa_backward"
)
def _follow_first(call: Call) -> list[Layout]:
    return [suggested_format(call[0].layout)(call.shape)]


@rule(
    "reflection_pad2d_backward reflection_pad3d_backward replication_pad2d_backward replication_pad3d_backward "
    "max_pool2d_with_indices_backward avg_pool2d_backward adaptive_max_pool2d_backward _adaptive_avg_pool2d_backward"
)
def _follow_second(call: Call) -> Layout:
    return suggested_format(call[1].layout)(call.shape)


@rule("channel_shuffle pixel_unshuffle")
def _shuffle(call: Call) -> Layout | list[Layout]:
    return call[0].layout if is_empty(call[0].layout) else _follow_first(call)


@rule("native_group_norm_backward")
def _group_norm_backward(call: Call) -> list[Layout]:
    input = call["input"].layout
    return [contiguous(input.shape) if is_empty(input) else in_format(input, suggested_format(input))]


@rule("_weight_norm_interface")
def _weight_norm(call: Call) -> list[Layout]:
    return [contiguous(call.shape), call["g"].layout]


@rule("roll")
def _roll(call: Call) -> Layout:
    layout = call[0].layout
    if is_empty(layout):
        return layout
    for shift, dim in zip(call["shifts"], call["dims"] or (), strict=False):
        cut = -shift % layout.shape[dim]
        layout = cat([slice(layout, dim, cut), slice(layout, dim, 0, cut)], dim)
    return layout if call["dims"] else contiguous(call.shape)


def _packed_format(layout: Layout) -> Format | None:
    if is_contiguous(layout):
        return Format.CONTIGUOUS
    return Format.CHANNELS_LAST if layout.ndim in (4, 5) and is_channels_last(layout) else None


@rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional"
)
def _batch_norm(call: Call) -> list[Layout]:
    input = call["input"].layout
    updates = len(call.results) == 5  # then it works on copies of the running statistics, and returns them
    vectors = [call["weight"], call["bias"]] + ([] if updates else [call["running_mean"], call["running_var"]])
    fast = _packed_format(input) if all(v is None or is_contiguous(v.layout) for v in vectors) else None
    layouts = [(fast or suggested_format(input))(input.shape), *map(contiguous, call.shapes[1:3])]
    if updates:
        layouts += [preserve(call["running_mean"].layout), preserve(call["running_var"].layout)]
    return layouts


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call) -> list[Layout]:
    gradient, input = call[0].layout, call[1].layout
    suggested = suggested_format(input)
    fast = _packed_format(input) if _packed_format(gradient) and suggested_format(gradient) is suggested else None
    return [(fast or suggested)(input.shape)]


@rule("constant_pad_nd")
def _constant_pad(call: Call) -> Layout:
    input = call[0].layout
    if all(amount <= 0 for amount in call[1]):  # a copy of a slice
        return preserve(Layout(call.shape, input.strides))
    return suggested_format(input)(call.shape)


@rule("cat")
def _cat(call: Call) -> Layout:
    return cat([tensor.layout for tensor in call[0]], call["dim"] or 0)


@rule("stack")
def _stack(call: Call) -> Layout:
    """Eager joins the inputs along a dimension that they have, and splits that in two. A last one is added first."""
    layouts, dim = [tensor.layout for tensor in call[0]], (call["dim"] or 0) % len(call.shape)
    if dim == layouts[0].ndim:
        return cat([unsqueeze(layout, dim) for layout in layouts], dim)
    return reshape(cat(layouts, dim), call.shape)


@rule("glu")
def _glu(call: Call) -> Layout:
    return elementwise(Layout(call.shape, call[0].layout.strides))
