"""Views."""

from stridewise import layout as rules
from stridewise.layout import Layout
from stridewise.pytorch.eager_layout.table import Call, rule


@rule("alias detach lift_fresh")
def _same(call: Call) -> Layout:
    return call[0].layout


@rule("view.default _unsafe_view _reshape_alias reshape")
def _reshape(call: Call) -> Layout:
    # Capture turns `reshape` into `view` where FakeTensor's strides allow it, and eager's may not.
    return rules.reshape(call[0].layout, call.shape)


@rule("permute")
def _permute(call: Call) -> Layout:
    return rules.permute(call[0].layout, call[1])


@rule("t")
def _t(call: Call) -> Layout:
    return rules.transpose(call[0].layout, 0, -1)


@rule("transpose.int")
def _transpose(call: Call) -> Layout:
    return rules.transpose(call[0].layout, call[1], call[2])


@rule("expand")
def _expand(call: Call) -> Layout:
    return rules.expand(call[0].layout, call.shape)


@rule("slice.Tensor")
def _slice(call: Call) -> Layout:
    return Layout(call.shape, rules.slice(call[0].layout, call["dim"] or 0, step=call["step"] or 1).strides)


@rule("select.int")
def _select(call: Call) -> Layout:
    return rules.select(call[0].layout, call[1], call[2])


@rule("squeeze")
def _squeeze(call: Call) -> Layout:
    return rules.squeeze(call[0].layout, call["dim"])


@rule("unsqueeze")
def _unsqueeze(call: Call) -> Layout:
    return rules.unsqueeze(call[0].layout, call[1])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: Call) -> list[Layout]:
    return [Layout(shape, call[0].layout.strides) for shape in call.shapes]


@rule("unbind.int")
def _unbind(call: Call) -> Layout | list[Layout]:
    return rules.select(call[0].layout, call["dim"] or 0) if call.results else []


@rule("as_strided empty_strided new_empty_strided")
def _as_strided(call: Call) -> Layout:
    return Layout(call.shape, call["stride"])


@rule("diagonal.default")
def _diagonal(call: Call) -> Layout:
    strides = call[0].layout.strides
    dims = (call["dim1"] or 0) % len(strides), (1 if call["dim2"] is None else call["dim2"]) % len(strides)
    kept = [stride for dim, stride in enumerate(strides) if dim not in dims]
    return Layout(call.shape, [*kept, sum(strides[dim] for dim in dims)])


@rule("unfold")
def _unfold(call: Call) -> Layout:
    strides, dim = list(call[0].layout.strides), call["dimension"]
    if not strides:
        return Layout(call.shape, [1])
    inside = strides[dim]
    strides[dim] *= call["step"]
    return Layout(call.shape, [*strides, inside])
