"""What random nets are made of. A layer gives an expression that reads x, or None if it does not apply to x.

It need not be valid: what eager refuses is dropped. Only the channels are the same at every call.
"""

LAYERS = {}  # with how often each is drawn
CHANNELS = (1, 3, 4, 8, 16, 24, 40)


def layer(weight):
    def register(function):
        LAYERS[function] = weight
        return function

    return register


def _rank(x):
    return x.ndim - 2 if 3 <= x.ndim <= 5 else None


def _dim(d, x):
    return d.rng.randrange(-1, x.ndim)


def _dims(d, x):
    return tuple(d.rng.sample(range(x.ndim), d.rng.randint(1, x.ndim - 1)))


@layer(10)
def convolution(d, x):
    if rank := _rank(x):
        channels, taps = x.shape[1], d.pick(1, 1, 2, 3, 3, 3, 5, 7 if rank == 1 else 3)
        groups = d.pick(1, 1, 1, 2, channels)
        outputs = channels * d.pick(1, 1, 2) if groups > 1 else d.pick(channels, *CHANNELS)
        settings = f"{channels}, {outputs}, {taps}, {d.pick(1, 1, 1, 2)}, groups={groups}, bias={d.pick(True, False)}"
        settings += f", padding={d.pick(0, taps // 2, taps // 2)}, dilation={d.pick(1, 1, 1, 2)}"
        if d.rng.random() < 0.2:
            return f"{d.module(f'nn.ConvTranspose{rank}d({settings})')}({x})"
        settings += f", padding_mode={d.pick(*['zeros'] * 6, 'reflect', 'replicate', 'circular')!r}"
        return f"{d.module(f'nn.Conv{rank}d({settings})')}({x})"


@layer(2)
def branches(d, x):
    if rank := _rank(x):
        sizes = [(d.pick(*CHANNELS), d.pick(1, 3)) for _ in range(d.pick(2, 3))]
        parts = [f"nn.Conv{rank}d({x.shape[1]}, {n}, {taps}, padding={taps // 2})" for n, taps in sizes]
        modules = d.module(f"nn.ModuleList([nn.BatchNorm{rank}d({sum(n for n, _ in sizes)}), {', '.join(parts)}])")
        joined = f"torch.cat([{', '.join(f'{modules}[{i + 1}]({x})' for i in range(len(parts)))}], 1)"
        return d.pick(joined, f"{joined}.tanh()", f"{modules}[0]({joined})")


@layer(4)
def linear(d, x):
    module = d.module(f"nn.Linear({x.shape[1]}, {d.pick(*CHANNELS)}, bias={d.pick(True, False)})")
    return f"{module}({x}.movedim(1, -1)).movedim(-1, 1)"


@layer(2)
def int8(d, x):
    channels, size = x.shape[1], d.pick(1, 1, 3)
    taps = (size,) * d.pick(0, *[_rank(x) or 0] * 3)
    groups = d.pick(1, 1, 2, channels) if taps else 1
    settings = f"{channels}, {channels if groups > 1 else d.pick(channels, *CHANNELS)}, {taps}"
    settings += f", {d.pick('torch.uint8, 0', 'torch.uint8, 118', 'torch.int8, -6')}"  # even, so that ties fall alike
    settings += f", {d.pick('float', 'steps', 'relu', 'sum')!r}"
    settings += f", groups={groups}, padding={size // 2}, stride={d.pick(1, 1, 2)}" if taps else ""
    levels, module = f"(({x} > 0) * 2.75 - ({d.other(x)} < 0.5) * 1.5)", d.module(f"Int8({settings})")
    y = f"{module}({levels})" if taps else f"{module}({levels}.movedim(1, -1)).movedim(-1, 1)"
    return f"{y}.to({x}.dtype)"


@layer(6)
def norm(d, x):
    channels, rank = x.shape[1], _rank(x) or 1
    kind = d.pick("batch", "batch", "frozen", "group", "instance", "layer", "rms", "unit")
    if kind in ("layer", "rms"):
        module = d.module(f"nn.LayerNorm({channels})" if kind == "layer" else f"nn.RMSNorm({channels}, eps=1e-5)")
        return f"{module}({x}.movedim(1, -1)).movedim(-1, 1)"
    if kind == "unit":
        dim = _dim(d, x) or 1  # of a batch of one it is the sign, whose gradient is rounding noise in eager too
        return f"F.normalize({x}, dim={dim}, eps=1e-2)" if x.shape[dim] > 1 else None
    source = {
        "batch": f"nn.BatchNorm{rank}d({channels}, affine={d.pick(True, True, False)})",
        "frozen": f"nn.BatchNorm{rank}d({channels}, track_running_stats=False)",
        "group": f"nn.GroupNorm({d.pick(1, 2, channels)}, {channels})",
        "instance": f"nn.InstanceNorm{rank}d({channels}, affine={d.pick(True, False)})",
    }[kind]
    return f"{d.module(source)}({x})"


@layer(9)
def activation(d, x):
    names = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "hardswish", "hardsigmoid")
    name = d.pick(*names, "relu", "hardtanh", "sigmoid", "tanh", "prelu", "glu", "softmax", "log_softmax", "logsigmoid")
    if name == "prelu":
        return f"{d.module(f'nn.PReLU({d.pick(1, x.shape[1])})')}({x})"
    return f"F.{name}({x}, {_dim(d, x)})" if name in ("glu", "softmax", "log_softmax") else f"F.{name}({x})"


@layer(2)
def in_place(d, x):
    if x.name != "x":
        return d.pick(f"{x}.relu_()", f"{x}.mul_(0.5)", f"{x}.add_({d.other(x)})", f"{x}[:, :1].fill_(0.25)")


@layer(7)
def arithmetic(d, x):
    y = d.other(x)
    return d.pick(
        *(f"{x} + {y}", f"{x} + {y}", f"{y} * {x}", f"torch.sub({x}, {y}, alpha=2)", f"{x} / ({y}.abs() + 1)"),
        *(f"torch.maximum({x}, {y} * 0.5)", f"torch.where({y} > 0, {x}, -{y})", f"torch.addcmul({y}, {x}, {x})"),
        *(f"{x}.masked_fill({y} < 0, 0.5)", f"{x} * {y}.mean({_dims(d, x)}, keepdim=True).sigmoid()"),
        *(f"{x} * 0.5 + 1", f"1 - {x}", f"{x}.clamp(-0.5, 1)", f"({x} * {x} + 1).rsqrt()", f"{x}.pow(2)"),
        *(f"({x}.abs() + 1).log()", f"(-{x}.abs()).exp()", f"{x}.erf()", f"{x}.sin()", f"({x} > 0) * {y}"),
    )


@layer(4)
def pool(d, x):
    if rank := _rank(x):
        taps, how = d.pick(2, 3), d.pick("max", "avg")
        if d.rng.random() < 0.35:
            return f"F.adaptive_{how}_pool{rank}d({x}, {d.pick(1, 1, 2, 3)})"
        own = f"dilation={d.pick(1, 1, 2)}" if how == "max" else f"count_include_pad={d.pick(True, False)}"
        return (
            f"F.{how}_pool{rank}d({x}, {taps}, {d.pick(1, 2)}, {d.pick(0, 1)}, ceil_mode={d.pick(False, True)}, {own})"
        )


@layer(3)
def reduction(d, x):
    how, keep = d.pick("sum", "mean", "mean", "amax", "amin", "var", "std", "norm"), d.pick(True, True, False)
    return f"{x}.{how}(dim={_dims(d, x)}, keepdim={keep})"


@layer(3)
def resampling(d, x):
    if rank := _rank(x):
        mode = d.pick("nearest", "nearest-exact", "area", ("linear", "bilinear", "trilinear")[rank - 1], "bicubic")
        size = d.pick("scale_factor=2", "scale_factor=2", "scale_factor=0.6", "size=5")
        padding = tuple(d.pick(0, 1, 2) for _ in range(2 * rank))
        return d.pick(
            *[f"F.interpolate({x}, {size}, mode={mode!r})"] * 3,
            *[f"F.pad({x}, {padding}, {d.pick('constant', 'reflect', 'replicate', 'circular')!r})"] * 2,
            d.pick(f"F.pixel_shuffle({x}, 2)", f"F.pixel_unshuffle({x}, 2)", f"F.channel_shuffle({x}, 2)"),
        )


@layer(5)
def view(d, x):
    a, b = d.rng.sample(range(x.ndim), 2)
    return d.pick(
        *(f"{x}.transpose({a}, {b})", f"{x}.permute({d.rng.sample(range(x.ndim), x.ndim)})", f"{x}.flatten(2)"),
        *(f"{x}.flatten(1)", f"{x}.unsqueeze({a})", f"{x}.squeeze({a})", f"{x}[..., ::2]", f"{x}[:, 1:]"),
        *(f"{x}[..., 1:-1]", f"{x}.select({a}, 0)", f"{x}.chunk(2, {a})[-1]", f"{x}.unflatten(1, (2, -1))"),
        *(f"{x}[:, :1].expand_as({x})", f"{x}.reshape({x}.shape[0], {x}.shape[1], -1)", f"{x}.detach()"),
    )


@layer(5)
def movement(d, x):
    y, dim = d.other(x), _dim(d, x)
    return d.pick(
        *(f"torch.cat([{x}, {y}], 1)", f"torch.cat([{y}, {x}, {x}], {dim})", f"torch.stack([{x}, {y}], {dim})"),
        *(f"{x}.contiguous()", f"{x}.clone()", f"{x}.contiguous(memory_format=torch.channels_last)"),
        f"{y} * torch.cat([-{x}.chunk(2, -1)[-1], {x}.chunk(2, -1)[0]], -1) + {x}",
        f"{y} * torch.stack([-{x}[..., 1::2], {x}[..., ::2]], -1).flatten(-2) + {x}",
        *(f"{x}.roll(2, {dim})", f"{x}.flip({dim})", f"{x}.repeat(1, 2, *[1] * {x.ndim - 2})"),
        *(f"{x}.half().to({x}.dtype)", f"F.dropout({x}, 0.25, self.training)", f"{x}.cumsum({dim})"),
    )


@layer(2)
def product(d, x):
    rows = f"{x}.flatten(2)"
    return d.pick(f"{rows} @ {d.other(x)}.flatten(2).mT * 0.1", f"({rows}.mT @ {rows} * 0.1).softmax(-1) @ {rows}.mT")


@layer(4)
def attention(d, x):
    if x.ndim < 3:
        return None
    channels, tokens, others = x.shape[1], f"{x}.flatten(2).mT", f"{d.other(x)}.flatten(2).mT"
    heads = d.pick(*(count for count in (1, 2, 4) if channels % count == 0))
    q, k = (f"{rows}.unflatten(2, ({heads}, -1)).transpose(1, 2)" for rows in (tokens, others))
    visible = f"({others}[:, None, None, :, 0] > -0.5)"
    option = d.pick(
        *("is_causal=False", "is_causal=True", "scale=0.3"),
        *(f"attn_mask={visible}", f"attn_mask=({k} @ {k}.mT).tanh()", f"attn_mask={visible}.mT"),
    )
    kind = d.pick("fused", "fused", "grouped", "written", "module", "block")
    if kind == "module":
        module = d.module(f"nn.MultiheadAttention({channels}, {heads}, batch_first=True)")
        return f"{module}(*[{tokens}] * 3, need_weights={d.pick(False, True)})[0].mT"
    if kind == "block" and channels == 1:  # a norm of one element has a gradient of 0, or rounding noise
        return None
    if kind == "block":
        settings = f"{channels}, {heads}, 16, 0.0, {d.pick('relu', 'gelu')!r}, norm_first={d.pick(False, True)}"
        return f"{d.module(f'nn.TransformerEncoderLayer({settings}, batch_first=True)')}({tokens}).mT"
    y = {
        "fused": f"F.scaled_dot_product_attention({q}, {k}, {q}, {option})",
        "grouped": f"F.scaled_dot_product_attention({q}, {k}[:, :1], {k}[:, -1:], {option}, enable_gqa=True)",
        "written": f"(({q} * 0.3 @ {k}.mT).masked_fill(~{visible}, -1e4).softmax(-1) @ {k})",
    }[kind]
    return f"{y}.mT.reshape({x}.shape)"


@layer(3)
def lookup(d, x):
    dim = _dim(d, x)
    places = f"(torch.arange({d.pick(1, 5)}) * 3 % {x}.shape[{dim}])"
    signs = f"({d.other(x)} > 0).long()"
    if d.rng.random() < 0.25:
        module = d.module(f"nn.Embedding(3, {d.pick(*CHANNELS)}, padding_idx={d.pick(None, 0)})")
        return f"{module}({signs}[:, 0]).movedim(-1, 1)"
    return d.pick(
        *(f"{x}.index_select({dim}, {places})", f"{x}.gather({dim}, {signs} * ({x}.shape[{dim}] - 1))"),
        *(f"{x}[:, torch.tensor([0, -1, 0])]", f"{x}.movedim({dim}, 0)[{places}].movedim(0, {dim})"),
    )
