"""Attention, and what it is made of."""

from stridewise.layout import Layout, contiguous, preserve, transpose
from stridewise.pytorch.eager_layout.table import Call, all_contiguous, rule

rule(
    "mv dot _addmm_activation _safe_softmax _native_multi_head_attention _transformer_encoder_layer_fwd "
    "_fused_rms_norm _fused_rms_norm_backward"
)(all_contiguous)


def heads_inside(shape: tuple[int, ...]) -> Layout:
    """[batch, heads, tokens, ...], stored as [batch, tokens, heads, ...]."""
    return transpose(contiguous((shape[0], shape[2], shape[1], *shape[3:])), 1, 2)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash(call: Call) -> list[Layout]:
    return [preserve(call[0].layout), heads_inside(call.shapes[1])]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_backward(call: Call) -> list[Layout]:
    return list(map(heads_inside, call.shapes))


@rule("_scaled_dot_product_efficient_attention")
def _efficient(call: Call) -> list[Layout]:
    return [heads_inside(call.shape)]


@rule("_scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention")
def _like_query(call: Call) -> list[Layout]:
    return [preserve(Layout(call.shape, call[0].layout.strides))]
