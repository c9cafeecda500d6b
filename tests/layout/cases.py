"""Seeded random calls of ATen operators on awkward layouts, for the property tests."""

import math
import random
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from stridewise.layout import Layout
from stridewise.pytorch.eager_layout import TensorMeta, result_layouts

aten = torch.ops.aten
FLOATS = [torch.float32] * 4 + [torch.float64, torch.bfloat16]
MIXED = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.bool]
FAMILIES = {}


class Case(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict

    def run(self):
        result = self.op(*self.args, **self.kwargs)
        if self.op is aten.convolution_backward.default:  # oneDNN also returns some that were not asked for
            return [gradient if wanted else None for gradient, wanted in zip(result, self.args[-1], strict=True)]
        return list(result) if isinstance(result, tuple | list) else [result]

    def inferred(self, results):
        args, kwargs = tree_map_only(torch.Tensor, meta_of, (self.args, self.kwargs))
        described = [None if r is None else (tuple(r.shape), r.dtype) for r in results]
        return result_layouts(self.op, args, kwargs, described)

    def __repr__(self):
        shown = tree_map_only(torch.Tensor, lambda t: f"{list(t.shape)}@{t.stride()}{t.dtype}", self[1:])
        return f"{self.op}{shown}".replace("torch.", "").replace("'", "")


def layout_of(tensor):
    return None if tensor is None else Layout(tensor.shape, tensor.stride())


def meta_of(tensor):
    return TensorMeta(layout_of(tensor), tensor.dtype, tensor.device)


def call(op, *args, **kwargs):
    return Case(op, args, kwargs)


def family(generate):
    FAMILIES[generate.__name__] = generate
    return generate


def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


class Maker(random.Random):
    def coin(self, chance=0.5):
        return self.random() < chance

    def op(self, names):
        return operator(self.choice(names.split()))

    def size(self, zero=0.04):
        return 0 if self.coin(zero) else self.choice([1, 1, 2, 3, 4])

    def shape(self, least=0, most=6, zero=0.04):
        return [
            self.size(zero) for _ in range(self.choice([r for r in (0, 1, 2, 3, 4, 4, 4, 5, 6) if least <= r <= most]))
        ]

    def images(self, dims, unbatched=0.15):
        batch = [] if self.coin(unbatched) else [self.size(0.06)]
        return batch + [self.size(0) for _ in range(dims + 1)]

    def broadcastable(self, shape):
        if self.coin():
            return shape
        return [1 if self.coin(0.3) else size for size in shape[self.choice([0, self.randint(0, len(shape))]) :]]

    def strides(self, shape):
        """Contiguous, channels last or permuted; perhaps with gaps, broadcasts, or any stride on size-1 dimensions."""
        order = list(range(len(shape)))[::-1]
        kind = self.random()
        if kind < 0.4 and len(shape) > 2:
            order = [1, *order[:-2], 0]
        elif kind < 0.7:
            self.shuffle(order)
        gaps, broadcast, odd = self.coin(0.25), self.coin(0.15), self.coin(0.25)
        strides, stride = [0] * len(shape), 1
        for dim in order:
            stride *= self.choice([1, 1, 2]) if gaps else 1
            if broadcast and self.coin(0.4):
                continue
            strides[dim] = self.choice([0, 1, 2, 7, 100]) if odd and shape[dim] <= 1 and self.coin() else stride
            stride *= max(shape[dim], 1) + (gaps and self.coin(0.3))
        return strides

    def tensor(self, shape, dtype=torch.float32, fill=1):
        strides, offset = self.strides(shape), self.choice([0, 0, 1, 3])
        length = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return torch.full((length,), fill, dtype=dtype).as_strided(shape, strides, offset)

    def like(self, tensor):
        return self.tensor(tensor.shape, tensor.dtype, fill=int(tensor.is_floating_point()))

    def maybe(self, value):
        return value if self.coin(0.7) else None

    def ints(self, count, least, most):
        return [self.randint(least, most) for _ in range(count)]

    def dim(self, shape):
        return self.randrange(-len(shape), len(shape)) if shape else 0


def cases(seed, count, families=None):
    """Yield `count` pairs of a case and eager's results. Calls that eager refuses are drawn again."""
    make, names = Maker(seed), list(families or FAMILIES)
    for index in range(count):
        for _ in range(1000):
            try:
                case = FAMILIES[names[index % len(names)]](make)
                results = case.run()
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue
            yield case, results
            break
        else:
            raise AssertionError(f"eager refuses every case of {names[index % len(names)]}")


UNARY = (
    "abs acos acosh angle asin asinh atan atanh bitwise_not ceil celu cos cosh deg2rad digamma elu erf erfc erfinv exp "
    "exp2 expm1 floor frac frexp.Tensor gelu hardshrink hardsigmoid hardswish hardtanh i0 isinf isnan isneginf "
    "isposinf leaky_relu lgamma log log10 log1p log2 log_sigmoid_forward logical_not logit mish nan_to_num neg rad2deg "
    "reciprocal relu round rsqrt sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink special_entr "
    "special_erfcx special_i1 special_ndtri sqrt tan tanh trunc"
)
WITH_SCALAR_OVERLOAD = (
    "add sub mul div rsub copysign fmod remainder bitwise_and bitwise_or bitwise_xor __lshift__ __rshift__ "
    "eq ne lt le gt ge"
)
BINARY = (
    "atan2 floor_divide fmax fmin gcd heaviside hypot igamma lcm logaddexp logaddexp2 logical_and "
    "logical_or logical_xor maximum minimum nextafter pow.Tensor_Tensor xlogy.Tensor clamp_min.Tensor clamp_max.Tensor "
    "bitwise_left_shift.Tensor special_xlog1py special_zeta complex polar"
)
# Each takes a gradient and a tensor, then these arguments.
BACKWARDS = {
    "gelu_backward": (), "hardsigmoid_backward": (), "hardswish_backward": (), "mish_backward": (), "silu_backward": (),
    "sigmoid_backward": (), "tanh_backward": (), "logit_backward": (), "threshold_backward": (0,),
    "hardtanh_backward": (0, 6), "hardshrink_backward": (0.5,), "softshrink_backward": (0.5,),
    "softplus_backward": (1, 20), "leaky_relu_backward": (0.1, False), "elu_backward": (1, 1, 1, False),
    "native_dropout_backward": (2.0,),
}  # fmt: skip


@family
def unary(m):
    return call(m.op(UNARY), m.tensor(m.shape(), m.choice(MIXED)))


def _operands(m, count, dtypes=MIXED):
    shape, dtype = m.shape(), m.choice(dtypes)
    tensors = [m.tensor(m.broadcastable(shape), dtype if m.coin(0.7) else m.choice(dtypes)) for _ in range(count)]
    return [tensors[0]] * count if m.coin(0.1) else tensors


@family
def binary(m):
    a, b = _operands(m, 2)
    if m.coin(0.05):  # these write to a tensor like the first operand
        return call(m.op("_prelu_kernel ldexp.Tensor"), a, m.tensor(m.broadcastable(a.shape), b.dtype))
    if m.coin(0.1):
        return call(aten.div.Tensor_mode, a, b, rounding_mode=m.choice(["floor", "trunc", None]))
    return call(m.op(BINARY) if m.coin() else operator(m.choice(WITH_SCALAR_OVERLOAD.split()) + ".Tensor"), a, b)


@family
def with_scalar(m):
    x, number = m.tensor(m.shape(), m.choice(MIXED)), m.choice([1, 2, 0.5, 3.0, -1, True])
    others = (
        "add.Tensor sub.Tensor mul.Tensor div.Tensor floor_divide.Scalar pow.Tensor_Scalar clamp clamp_min clamp_max"
    )
    return m.choice([
        call(operator(m.choice(WITH_SCALAR_OVERLOAD.split()) + ".Scalar"), x, number),
        call(m.op(f"{others} fill.Scalar full_like xlogy.Scalar_Other special_xlog1py.other_scalar"), x, number),
        call(m.op("pow.Scalar remainder.Scalar_Tensor xlogy.Scalar_Self bitwise_and.Scalar_Tensor"), number, x),
        call(m.op("threshold clamp hardtanh"), x, number, 4),
        call(aten.pow.Tensor_Scalar, x, m.choice([0, 1, 2, 0.5])),
        call(aten.div.Scalar_mode, x, number, rounding_mode=m.choice(["floor", "trunc"])),
    ])  # fmt: skip


@family
def ternary(m):
    a, b, c = _operands(m, 3)
    mask = m.tensor(c.shape, torch.bool)
    return m.choice([
        call(aten.where.self, mask, a, b),
        call(aten.clamp.Tensor, a, m.maybe(b), m.maybe(c)),
        call(m.op("addcmul addcdiv lerp.Tensor"), a, b, c),
        call(aten.lerp.Scalar, a, b, 0.5),
        call(aten.masked_fill.Scalar, a, mask, 0),
        call(aten.masked_fill.Tensor, a, mask, torch.tensor(0)),
    ])  # fmt: skip


@family
def activation_backward(m):
    x = m.tensor(m.shape(), m.choice(FLOATS))
    if m.coin(0.06):
        return call(aten.log_sigmoid_backward.default, m.like(x), x, aten.log_sigmoid_forward(x)[1])
    if m.coin(0.06):
        return call(aten._prelu_kernel_backward.default, m.like(x), x, m.tensor(m.broadcastable(x.shape), x.dtype))
    name = m.choice(list(BACKWARDS))
    if name == "gelu_backward" and x.ndim == 6:  # there eager's result can have a corrupt shape
        x = m.tensor(x.shape[1:], x.dtype)
    return call(operator(name), m.like(x), x, *BACKWARDS[name])


@family
def copies(m):
    x = m.tensor(m.shape(), m.choice(MIXED))
    formats = [None, None, torch.preserve_format, torch.contiguous_format, torch.channels_last, torch.channels_last_3d]
    memory_format, dim = m.choice(formats), m.dim(x.shape)
    return m.choice([
        lambda: call(m.op("clone empty_like zeros_like ones_like rand_like"), x, memory_format=memory_format),
        lambda: call(aten._to_copy.default, x, dtype=m.choice(MIXED), memory_format=memory_format),
        lambda: call(aten.copy.default, x, m.tensor(m.broadcastable(x.shape))),
        lambda: call(aten.fill.Tensor, x, torch.tensor(1)),
        lambda: call(m.op("new_zeros new_ones new_empty"), x, m.shape()),
        lambda: call(aten.empty.memory_format, x.shape, memory_format=memory_format),
        lambda: call(aten.flip.default, x, [dim]),
        lambda: call(aten.native_dropout.default, x, 0.5, True),
        lambda: call(aten.slice_scatter.default, x, m.like(aten.slice(x, dim, 1)), dim, 1),
        lambda: call(aten.select_scatter.default, x, m.like(x.select(dim, 0)), dim, 0),
    ])()  # fmt: skip


def regrouped(m, shape):
    """Another shape with as many elements."""
    sizes = []
    for size in shape:
        if sizes and m.coin(0.4):
            sizes[-1] *= size
        elif size != 1 or m.coin():
            sizes += [2, 2] if size == 4 and m.coin() else [size]
        sizes += [1] * m.coin(0.15)
    if m.coin(0.15):
        m.shuffle(sizes)
    if sizes and m.coin(0.3):
        sizes[m.randrange(len(sizes))] = -1
    return sizes


@family
def views(m):
    x = m.tensor(m.shape())
    dim, bound = m.dim(x.shape), lambda: m.maybe(m.randint(-5, 5))
    expanded = [m.size() for _ in range(m.choice([0, 0, 1, 2]))]
    expanded += [m.size() if size == 1 else m.choice([size, -1]) for size in x.shape]
    return m.choice([
        call(m.op("view _unsafe_view"), x, regrouped(m, x.shape)),
        call(aten.reshape.default, x, regrouped(m, x.shape)),
        call(aten.permute.default, x, m.sample(range(x.ndim), x.ndim)),
        call(m.op("t alias detach squeeze"), x),
        call(aten.transpose.int, x, dim, m.dim(x.shape)),
        call(aten.expand.default, x, expanded),
        call(aten.slice.Tensor, x, dim, bound(), bound(), m.randint(1, 3)),
        call(aten.select.int, x, dim, m.randint(-1, 1)),
        call(m.op("squeeze.dim unsqueeze unbind.int"), x, dim),
        call(aten.squeeze.dims, x, m.sample(range(x.ndim), m.randint(0, x.ndim))),
        call(aten.split.Tensor, x, m.randint(1, 3), dim),
        call(aten.split_with_sizes.default, x, [1, m.size()], dim),
        call(aten.as_strided.default, x, [1] * x.ndim, m.strides(x.shape)),
        call(aten.diagonal.default, x, m.randint(-1, 1), dim, m.dim(x.shape)),
        call(aten.unfold.default, x, dim, m.size(), m.randint(1, 2)),
    ])  # fmt: skip


@family
def convolution(m):
    dims, groups, transposed, dtype = m.randint(1, 3), m.choice([1, 1, 2]), m.coin(0.3), m.choice(FLOATS)
    inputs, outputs, kernel = m.size(0.03), m.size(0), [m.choice([1, 1, 2, 3]) for _ in range(dims)]
    batch = m.choice([1, 1, 1, 1, 2, 2, 3, 16, 0])
    x = m.tensor([batch, inputs * groups, *(m.size(0) for _ in range(dims))], dtype)
    w = m.tensor([inputs * groups, outputs, *kernel] if transposed else [outputs * groups, inputs, *kernel], dtype)
    stride, padding, dilation = (m.ints(dims, least, least + m.coin(0.3)) for least in (1, 0, 1))
    padding = [
        min(p, k - 1) for p, k in zip(padding, kernel, strict=True)
    ]  # oneDNN crashes on windows of padding alone
    extra = [m.randrange(s) if transposed else 0 for s in stride]
    bias = m.maybe(torch.ones(outputs * groups, dtype=dtype))
    return call(aten.convolution.default, x, w, bias, stride, padding, dilation, transposed, extra, groups)


@family
def convolution_backward(m):
    forward = convolution(m)
    (y,), (x, w, _, *attributes) = forward.run(), forward.args
    mask = [m.coin(0.8) for _ in range(3)]
    return call(aten.convolution_backward.default, m.like(y), x, w, [y.shape[1]], *attributes, mask)


@family
def pooling(m):
    dims = m.randint(2, 3)
    x = m.tensor(m.images(dims), m.choice(FLOATS[:-1]))
    if m.coin():
        size = [1] * dims if m.coin(0.2) else [m.size() for _ in range(dims)]
        return call(m.op(f"_adaptive_avg_pool{dims}d adaptive_max_pool{dims}d"), x, size)
    kernel = m.ints(dims, 1, 3)
    window = kernel, m.ints(dims, 1, 2), [m.randint(0, k // 2) for k in kernel]
    if m.coin():
        return call(operator(f"avg_pool{dims}d"), x, *window, m.coin(), m.coin(), None)
    return call(operator(f"max_pool{dims}d_with_indices"), x, *window, [1] * dims, m.coin())


@family
def pooling_backward(m):
    forward = pooling(m)
    (y, *indices), (x, *attributes) = forward.run(), forward.args
    name = forward.op.overloadpacket.__name__
    return call(operator(f"{name}_backward"), m.like(y), x, *([] if "adaptive" in name else attributes), *indices)


@family
def reductions(m):
    x = m.tensor(m.shape(), m.choice(FLOATS))
    dims, dim = m.sample(range(x.ndim), m.randint(0, x.ndim)), m.dim(x.shape)
    return m.choice([
        call(m.op("mean.dim sum.dim_IntList amax amin"), x, dims, m.coin()),
        call(m.op("var.correction var_mean.correction std.correction"), x, dims, correction=-1, keepdim=m.coin()),
        call(m.op("max.dim min.dim argmax argmin any.dim"), x, dim, m.coin()),
        call(aten.linalg_vector_norm.default, x, 2, dims, m.coin()),
        call(m.op("sum mean max min"), x),
        call(m.op("_softmax _log_softmax"), x, dim, False),
        call(m.op("_softmax_backward_data _log_softmax_backward_data"), m.like(x), x, dim, x.dtype),
        call(aten.cumsum.default, x, dim),
    ])  # fmt: skip


@family
def products(m):
    batch, rows, depth, columns = (m.size() for _ in range(4))
    a, b = m.tensor([batch, rows, depth]), m.tensor([batch, depth, columns])
    added = m.tensor(m.broadcastable([rows, columns]))
    return m.choice([
        call(aten.mm.default, m.tensor(a.shape[1:]), m.tensor(b.shape[1:])),
        call(aten.addmm.default, added, m.tensor(a.shape[1:]), m.tensor(b.shape[1:])),
        call(aten.bmm.default, a, b),
        call(aten.baddbmm.default, added, a, b),
    ])  # fmt: skip


@family
def batch_norm(m):
    x = m.tensor(m.shape(2, 5, zero=0))
    weight, bias, mean, variance = (m.tensor(x.shape[1:2]) if m.coin(0.2) else torch.ones(x.shape[1]) for _ in range(4))
    affine, training = (m.maybe(weight), m.maybe(bias)), m.coin()
    saved = torch.ones(x.shape[1])
    return m.choice([
        call(m.op("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"),
             x, *affine, mean, variance, training, 0.1, 1e-5),
        call(aten._native_batch_norm_legit_no_training.default, x, *affine, mean, variance, 0.1, 1e-5),
        call(aten._native_batch_norm_legit.no_stats, x, *affine, True, 0.1, 1e-5),
        call(aten.native_batch_norm_backward.default, m.like(x), x, affine[0], mean, variance, saved, saved, training,
             1e-5, [m.coin(0.9), affine[0] is not None, affine[0] is not None]),
    ])  # fmt: skip


@family
def layer_norm(m):
    x = m.tensor(m.shape(1, 5))
    shape = x.shape[m.randrange(x.ndim) :]
    weight, bias = m.tensor(shape), m.tensor(shape)
    forward = call(aten.native_layer_norm.default, x, shape, m.maybe(weight), m.maybe(bias), 1e-5)
    if m.coin():
        return forward
    mask = [m.coin(0.8) for _ in range(3)]
    return call(aten.native_layer_norm_backward.default, m.like(x), x, shape, *forward.run()[1:], weight, bias, mask)


@family
def group_norm(m):
    x = m.tensor([m.size(), *m.shape(1, 4, zero=0)])
    weight, groups = torch.ones(x.shape[1]), m.choice([1, x.shape[1]])
    sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:]), groups
    forward = call(aten.native_group_norm.default, x, m.maybe(weight), m.maybe(weight), *sizes, 1e-5)
    y, *saved = forward.run()
    if m.coin():
        return forward
    return call(aten.native_group_norm_backward.default, torch.ones_like(y), x, *saved, weight, *sizes, [True] * 3)


@family
def cat(m):
    shape = m.shape(1)
    dim, tensors = m.dim(shape), []
    for _ in range(m.randint(1, 3)):
        shape[dim] = m.size()
        tensors.append(m.tensor([0] if m.coin(0.05) else shape, m.choice(MIXED)))
    return call(aten.cat.default, tensors, dim)


@family
def stack(m):
    shape = m.shape(0, 5)
    tensors = [m.tensor(shape, m.choice(MIXED)) for _ in range(m.randint(1, 3))]
    return call(aten.stack.default, tensors[:1] * len(tensors) if m.coin() else tensors, m.dim([0, *shape]))


@family
def loss_backward(m):
    x, reduction = m.tensor(m.shape()), m.randint(0, 2)
    name, *rest = m.choice([("mse",), ("huber", 1.0), ("smooth_l1", 1.0)])
    gradient = torch.ones(()) if reduction else m.like(x)
    return call(operator(f"{name}_loss_backward"), gradient, x, m.like(x), reduction, *rest)


@family
def padding(m):
    if m.coin(0.35):
        x = m.tensor(m.shape(1))
        return call(aten.constant_pad_nd.default, x, m.ints(2 * m.randint(0, x.ndim), -1, m.randint(0, 1)), 0.0)
    dims = m.randint(1, 3)
    name = f"{m.choice(['reflection', 'replication'])}_pad{dims}d"
    x, pads = m.tensor(m.images(dims)), m.ints(2 * dims, 0, m.randint(0, 1))
    forward = call(operator(name), x, pads)
    return forward if m.coin() else call(operator(f"{name}_backward"), m.like(forward.run()[0]), x, pads)


@family
def upsampling(m):
    dims = m.randint(1, 3)
    x = m.tensor(m.images(dims, unbatched=0), m.choice(FLOATS))
    size = x.shape[2:] if m.coin(0.15) else [m.size(0) for _ in range(dims)]
    linear = f"upsample_{['', 'bi', 'tri'][dims - 1]}linear{dims}d"
    smooth = ["upsample_bicubic2d", "_upsample_bilinear2d_aa"] if dims == 2 else []
    name = m.choice([f"upsample_nearest{dims}d", f"_upsample_nearest_exact{dims}d", linear, *smooth])
    corners = [] if "nearest" in name else [m.coin()]
    return m.choice([
        call(operator(name), x, size, *corners),
        call(operator(f"{name}.vec"), x, size, *corners, None),
        call(operator(f"{name}_backward"), m.tensor([*x.shape[:2], *size], x.dtype), size, x.shape, *corners),
    ])  # fmt: skip


@family
def others(m):
    x = m.tensor(m.shape(1, 5))
    dim, end = m.dim(x.shape), m.choice([0, x.ndim - 1])
    gain = m.tensor([size if d == end else 1 for d, size in enumerate(x.shape)])
    return m.choice([
        lambda: call(aten.glu.default, x, dim),
        lambda: call(aten.glu_backward.default, m.like(aten.glu(x, dim)), x, dim),
        lambda: call(m.op("channel_shuffle pixel_shuffle pixel_unshuffle"), x, m.randint(1, 2)),
        lambda: call(aten._weight_norm_interface.default, x if x.numel() else None, gain, end),
        lambda: call(aten.repeat.default, x, m.ints(x.ndim + m.coin(), 1, 2)),
        lambda: call(aten.roll.default, x, [1], [dim]),
        lambda: call(aten.index_select.default, x, dim, torch.zeros(m.size(), dtype=torch.int64)),
        lambda: call(aten.slice_backward.default, x, x.shape, dim, 0, 9, 1),
    ])()  # fmt: skip
