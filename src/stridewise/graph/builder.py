"""`Graph`: operators in cuDNN's vocabulary, declared ahead and planned as a whole."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise import layout
from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from stridewise.graph import read
from stridewise.graph.arrays import as_tensor
from stridewise.graph.plan import Frozen, Plan, Tensor, all_plans
from stridewise.ir import graph as ir
from stridewise.ir.builders import conv, pools
from stridewise.ir.builders.attention import attention, attention_gradients
from stridewise.ir.builders.axes import Ints
from stridewise.ir.builders.conv import Padding
from stridewise.ir.builders.matmul import matmul
from stridewise.ir.formula import Expr
from stridewise.ir.ops import (
    Attention,
    AvgPool,
    Conv,
    ConvDgrad,
    Convolution,
    Linear,
    MatMul,
    MaxPool,
    Pointwise,
    Pool,
    Reshape,
)
from stridewise.ir.passes.pipeline import optimized
from stridewise.ir.types import FLOATS, DType
from stridewise.layout import Layout
from stridewise.planning.policy import Policy
from stridewise.pytorch.arguments import flag, integer, real
from stridewise.pytorch.eager_layout import TensorMeta, result_layouts
from stridewise.tuning.executable import Executable
from stridewise.tuning.replay import replay

_SCALAR = Layout((), ())


def _activation(name: str) -> Callable[["Graph", Tensor], Tensor]:
    def activation(self: "Graph", input: Tensor) -> Tensor:
        return self._activate(name, input)

    activation.__name__, activation.__doc__ = name, f"`torch.nn.functional.{name}`."
    return activation


def _like(x: Tensor, y: ir.Value) -> Layout:
    return layout.preserve(x._layout) if x.shape == y.shape else layout.contiguous(y.shape)


class Graph:
    """Declare inputs, apply operators, mark outputs, then `build` a plan. Results have eager's dtypes and strides."""

    def __init__(self) -> None:
        self._ir = ir.Graph()
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._biases: dict[ir.Node | None, ir.Value] = {}  # the additions that a product can take as its bias

    # Inputs and outputs

    def tensor(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        constant: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """An input, contiguous unless `strides` are given. A constant one is packed once, and again when it changes."""
        sizes = read.sizes("tensor", "shape", shape)
        source = (
            layout.contiguous(sizes) if strides is None else Layout(sizes, read.sizes("tensor", "strides", strides))
        )
        if str(device).partition(":")[0] not in ("cpu", "cuda"):
            raise DTypeError(f"tensor: no engine runs on device {device}")
        place = f"cuda:{torch.cuda.current_device()}" if str(device) == "cuda" else str(device).replace("cpu:0", "cpu")
        if self._inputs and place != self._ir.device:
            raise DTypeError(f"tensor: the graph's inputs are on {self._ir.device}, but this one is on {place}")
        value = self._ir.input(source, read.dtype("tensor", dtype), flag("tensor", "constant", constant))
        self._ir.device = place
        self._inputs.append(Tensor(self._ir, value, source, name or f"input {len(self._inputs)}"))
        return self._inputs[-1]

    def tensor_like(self, array: Any, constant: bool = False, name: str | None = None) -> Tensor:
        """An input with the shape, strides, dtype and device of a torch tensor or a DLPack array."""
        x = as_tensor(array, "tensor_like: the array")
        return self.tensor(x.shape, x.stride(), x.dtype, x.device, constant, name)

    def output(self, tensor: Tensor, dtype: torch.dtype | None = None, strides: Sequence[int] | None = None) -> Tensor:
        """Mark the next output, after a `cast` to `dtype` and with any dense `strides`, if those are given."""
        self._own("output", tensor)
        result = tensor if dtype is None else self.cast(tensor, dtype)
        dense = layout.preserve(result._layout)
        if strides is not None:
            dense = Layout(result.shape, read.sizes("output", "strides", strides))
            if not layout.is_dense(dense):
                raise ShapeError(
                    f"output: strides {list(strides)} leave gaps or overlaps in shape {list(result.shape)}"
                )
        if dense != result._layout:
            result = Tensor(self._ir, result._value, dense, result.name)
        self._outputs.append(result)
        return result

    # Products

    def conv_fprop(
        self, image: Tensor, weight: Tensor, padding: Padding = 0, stride: Ints = 1, dilation: Ints = 1, groups: int = 1
    ) -> Tensor:
        """A convolution in 1 to 3 dimensions. A dimension's padding may be (before, after). int8 gives float32."""
        x, w = self._own("conv_fprop", image, weight)
        settings = read.convolution("conv_fprop", x, padding, stride, dilation, groups)
        return self._convolved("conv_fprop", conv.conv(self._ir, "conv_fprop", x, w, **settings), image, weight)

    def conv_dgrad(
        self,
        loss: Tensor,
        filter: Tensor,
        padding: Padding = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        groups: int = 1,
        input_shape: Sequence[int] | None = None,
    ) -> Tensor:
        """The gradient of `conv_fprop` for its image, which by default is the smallest that gives `loss` its shape."""
        name, size = "conv_dgrad", None
        dy, w = self._own(name, loss, filter)
        form = conv.geometry(name, dy, w, **read.convolution(name, dy, padding, stride, dilation, groups))
        if input_shape is not None:
            size = read.spatial(name, "input_shape", input_shape, (dy.shape[0], w.shape[1] * form.groups), form.rank)
        return self._convolved(name, conv.data_gradient(self._ir, name, form, dy, w, size), loss, filter)

    def conv_wgrad(
        self,
        image: Tensor,
        loss: Tensor,
        padding: Padding = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        groups: int = 1,
        filter_shape: Sequence[int] | None = None,
    ) -> Tensor:
        """The gradient of `conv_fprop` for its weight. `filter_shape` is needed where a stride leaves it open."""
        name, taps = "conv_wgrad", None
        x, dy = self._own(name, image, loss)
        if isinstance(padding, str) and padding != "valid":
            raise ShapeError(f"{name}: padding must be integers or 'valid', not {padding!r}")
        form = conv.geometry(name, x, dy, **read.convolution(name, x, padding, stride, dilation, groups))
        if filter_shape is not None:
            taps = read.spatial(name, "filter_shape", filter_shape, (dy.shape[1], x.shape[1] // form.groups), form.rank)
        dw = conv.weight_gradient(self._ir, name, form, x, dy, taps)
        last = layout.Format.CHANNELS_LAST in map(layout.suggested_format, (image._layout, loss._layout))
        return self._result("conv_wgrad", dw, (layout.channels_last if last else layout.contiguous)(dw.shape))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """[..., m, k] times [..., k, n], as `torch.matmul`. int8, which needs b to be one matrix, gives float32."""
        y = matmul(self._ir, *self._own("matmul", a, b))
        return self._result("matmul", y, layout.contiguous(y.shape))

    def sdpa(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        attn_scale: float | None = None,
        bias: Tensor | None = None,
        use_causal_mask: bool = False,
        generate_stats: bool = False,
    ) -> Any:
        """softmax(attn_scale q kᵀ + bias) v on [batch, heads, tokens, width]. k and v may have fewer heads.

        With `generate_stats` it gives a pair: the result, and the log-sum-exp that `sdpa_backward` needs.
        """
        operands = self._own("sdpa", q, k, v, *[] if bias is None else [bias])
        y, stats = attention(self._ir, *operands, **read.attention("sdpa", operands, attn_scale, use_causal_mask))
        result = self._result("sdpa", y, _like(q, y))
        if not flag("sdpa", "generate_stats", generate_stats):
            return result
        stats = self._ir.reshape(stats, (*stats.shape, 1))
        return result, self._result("sdpa", stats, layout.contiguous(stats.shape))

    def sdpa_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        dO: Tensor,
        stats: Tensor,
        *,
        attn_scale: float | None = None,
        bias: Tensor | None = None,
        use_causal_mask: bool = False,
    ) -> tuple[Tensor, ...]:
        """The gradients of `sdpa` for q, k and v, from its two results and the gradient of the first."""
        name = "sdpa_backward"
        operands = self._own(name, dO, q, k, v, o, stats, *[] if bias is None else [bias])
        if stats.shape != (*o.shape[:-1], 1):
            raise ShapeError(f"{name}: o {list(o.shape)} needs stats of {[*o.shape[:-1], 1]}, not {list(stats.shape)}")
        operands[5] = self._ir.reshape(operands[5], o.shape[:-1])
        settings = read.attention(name, operands[1:], attn_scale, use_causal_mask)
        gradients = attention_gradients(self._ir, *operands, **settings)
        return tuple(self._result(name, dx, _like(x, dx)) for x, dx in zip((q, k, v), gradients, strict=True))

    # Pooling

    def max_pool(
        self,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        x = self._floating("max_pool", input)
        axes = read.windows("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
        return self._pool("max", MaxPool(axes), input)

    def avg_pool(
        self,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        axes = read.windows("avg_pool", self._floating("avg_pool", input), kernel_size, stride, padding, 1, ceil_mode)
        divisor = None if divisor_override is None else integer("avg_pool", "divisor_override", divisor_override)
        return self._pool(
            "avg", AvgPool(axes, flag("avg_pool", "count_include_pad", count_include_pad), divisor), input
        )

    def adaptive_max_pool(self, input: Tensor, output_size: Ints) -> Tensor:
        axes = read.cover("adaptive_max_pool", self._floating("adaptive_max_pool", input), output_size)
        return self._pool("adaptive_max", MaxPool(axes), input)

    def adaptive_avg_pool(self, input: Tensor, output_size: Ints) -> Tensor:
        axes = read.cover("adaptive_avg_pool", self._floating("adaptive_avg_pool", input), output_size)
        return self._pool("adaptive_avg", AvgPool(axes), input)

    def pooling(self, input: Tensor, mode: str, *args: Any, **kwargs: Any) -> Tensor:
        """The pool that `mode` names: "max", "avg", "adaptive_max" or "adaptive_avg"."""
        if mode not in ("max", "avg", "adaptive_max", "adaptive_avg"):
            raise ArgumentError(f"pooling: mode must be max, avg, adaptive_max or adaptive_avg, but got {mode!r}")
        return getattr(self, f"{mode}_pool")(input, *args, **kwargs)

    # Elementwise operators

    def add(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self._binary("add", a, b)

    def sub(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self._binary("sub", a, b)

    def mul(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self._binary("mul", a, b)

    def div(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self._binary("div", a, b)

    def bias(self, input: Tensor, bias: Tensor | float) -> Tensor:
        """input + bias, in the input's dtype. A 1-D bias has a value for each channel; any other broadcasts."""
        result = self._per_channel("bias", "add", input, bias)
        y, dim = input._value, self._channel_dim(input)
        if isinstance(bias, Tensor) and y.node and isinstance(y.node.op, Conv | ConvDgrad | Linear):
            along = [1] * (y.ndim - len(bias.shape)) + list(bias.shape)
            per_channel = bias._value.numel == y.shape[dim] and (len(bias.shape) == 1 or along[dim] == y.shape[dim])
            if per_channel and bias._value.dtype in (y.dtype, y.dtype.accumulator):
                self._biases[result._value.node] = bias._value
        return result

    def scale(self, input: Tensor, scale: Tensor | float) -> Tensor:
        """input * scale, in the input's dtype. A 1-D scale has a value for each channel; any other broadcasts."""
        return self._per_channel("scale", "mul", input, scale)

    def cast(self, input: Tensor, dtype: torch.dtype) -> Tensor:
        """To a floating-point type; or to int8, rounded half to even and saturated."""
        (x,), target = self._own("cast", input), read.dtype("cast", dtype)
        if target is x.dtype:
            return input
        if target in FLOATS:
            y = self._ir.cast(x, target)
        elif target is DType.int8 and x.dtype in FLOATS:
            y = self._ir.map(lambda a: a.round().clamp(-128, 127), x, dtype=target, compute=x.dtype.accumulator)
        else:
            raise DTypeError(f"cast: cannot cast {x.dtype} to {target}; only to floating point, and from that to int8")
        return self._result("cast", y, layout.preserve(input._layout))

    relu, relu6, sigmoid, tanh = map(_activation, ("relu", "relu6", "sigmoid", "tanh"))
    silu, hardswish, hardsigmoid = map(_activation, ("silu", "hardswish", "hardsigmoid"))
    swish = silu

    def leaky_relu(self, input: Tensor, negative_slope: float = 0.01) -> Tensor:
        return self._activate("leaky_relu", input, real("leaky_relu", "negative_slope", negative_slope))

    def elu(self, input: Tensor, alpha: float = 1.0) -> Tensor:
        return self._activate("elu", input, real("elu", "alpha", alpha))

    def gelu(self, input: Tensor, approximate: str = "none") -> Tensor:
        if approximate not in ("none", "tanh"):
            raise ArgumentError(f"gelu: approximate must be 'none' or 'tanh', but got {approximate!r}")
        return self._activate("gelu_tanh" if approximate == "tanh" else "gelu", input)

    # Planning

    def plans(self, policy: Policy | None = None) -> list[Plan]:
        """Every plan that the policy allows, the best first. They differ in the step with the most arithmetic."""
        policy = read.policy("plans", policy)
        return all_plans(self._freeze("plans", policy), policy)

    def build(self, policy: Policy | None = None, config: Any = None) -> Plan:
        """The best plan, or the one that an earlier plan's `config` describes. The policy applies to both."""
        policy = read.policy("build", policy)
        frozen = self._freeze("build", policy)
        executable = Executable(frozen.fused, policy) if config is None else replay(frozen.fused, policy, config)
        executable.program  # noqa: B018 (compiles it now, and not at the first call)
        return Plan(frozen, executable, pinned=config is not None)

    def _freeze(self, name: str, policy: Policy) -> Frozen:
        """A fused copy. A product holds its bias, as in a compiled model, so that both share tuned choices."""
        if not self._outputs:
            raise ArgumentError(f"{name}: the graph has no output; mark one with Graph.output")
        graph = ir.Graph(self._ir.device)
        graph.literals, graph.outputs = dict(self._ir.literals), [(y._value, y._layout) for y in self._outputs]
        self._ir.outputs = graph.outputs
        readers = self._ir.readers()
        copies: dict[ir.Value, ir.Value] = {}
        if graph.device != "cpu" and policy.weights != "frozen":  # a write to a GPU's memory cannot be noticed
            copies = {x._value: graph.input(x._layout, x._value.dtype) for x in self._inputs}
        for node in self._ir.nodes:
            graph.label, op, inputs = node.labels[0], node.op, [copies.get(value, value) for value in node.inputs]
            product = inputs[0].node
            if node in self._biases and product is not None and readers[node.inputs[0]] == [node]:
                bias = copies.get(self._biases[node], self._biases[node])
                op, inputs = product.op, [*product.inputs, graph.reshape(bias, (bias.numel,))]
            copies.update(zip(node.outputs, graph.add(op, *inputs), strict=True))
        graph.outputs = [(copies.get(value, value), dense) for value, dense in graph.outputs]
        fused = optimized(graph)
        used = fused.readers()
        inputs_used = tuple(x for x in self._inputs if copies.get(x._value, x._value) in used)
        fused.inputs = {copies.get(x._value, x._value): x._layout for x in inputs_used}
        return Frozen(self._ir, fused, inputs_used, tuple(self._outputs))

    def _own(self, name: str, *tensors: Any) -> list[ir.Value]:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                got = type(tensor).__name__
                raise ArgumentTypeError(
                    f"{name}: expected a tensor of this graph, but got a {got}; use Graph.tensor_like"
                )
            if tensor._owner is not self._ir:
                raise ArgumentError(f"{name}: {tensor} belongs to another graph")
        self._ir.label = name
        return [tensor._value for tensor in tensors]

    def _floating(self, name: str, input: Tensor) -> ir.Value:
        (x,) = self._own(name, input)
        if x.dtype not in FLOATS:
            raise DTypeError(f"{name}: expected a floating-point tensor, but got {x.dtype}; use Graph.cast")
        return x

    def _result(self, name: str, value: ir.Value, eager: Layout) -> Tensor:
        return Tensor(self._ir, value, eager, f"result of {name}")

    def _convolved(self, name: str, y: ir.Value, x: Tensor, w: Tensor) -> Tensor:
        assert y.node is not None and isinstance(y.node.op, Convolution)
        op, dtype, device = y.node.op, TO_TORCH[y.dtype], torch.device(self._ir.device)
        transposed = isinstance(op, ConvDgrad)
        # Eager has no uneven padding. The larger side stands for it here, and the smaller where padding crops.
        padding = [(min if transposed else max)(pair) for pair in op.padding]
        operands = [TensorMeta(operand._layout, dtype, device) for operand in (x, w)]
        arguments = (*operands, None, op.stride, padding, op.dilation, transposed, (0,) * op.rank, op.groups)
        (eager,) = result_layouts(torch.ops.aten.convolution.default, arguments, {}, [(y.shape, dtype)])
        return self._result(name, y, eager)

    def _pool(self, kind: str, op: Pool, x: Tensor) -> Tensor:
        (y,) = pools.pool(self._ir, op, x._value)
        return self._result(f"{kind}_pool", y, layout.pooling(x._layout, y.shape[2:], kind))

    def _activate(self, name: str, input: Tensor, *parameters: float) -> Tensor:
        y = self._ir.map(lambda a: Expr(name, a, *parameters), self._floating(name, input))
        return self._result(name, y, (layout.preserve if name == "relu6" else layout.elementwise)(input._layout))

    def _binary(self, name: str, *operands: Any) -> Tensor:
        tensors = [operand for operand in operands if not isinstance(operand, numbers.Real)]
        if not tensors:
            raise ArgumentTypeError(f"{name}: one operand must be a tensor")
        self._own(name, *tensors)
        metas = [torch.empty(x.shape, dtype=x.dtype, device="meta") if x in tensors else x for x in operands]
        dtype = FROM_TORCH[torch.result_type(*metas)]
        if dtype not in FLOATS:
            raise DTypeError(f"{name}: the result would be {dtype}; use Graph.cast to compute in floating point")
        values = [x._value if x in tensors else self._ir.literal(float(x), dtype.accumulator) for x in operands]
        y = self._ir.map(lambda a, b: Expr(name, a, b), *values, dtype=dtype)
        return self._result(name, y, layout.elementwise(*(x._layout if x in tensors else _SCALAR for x in operands)))

    def _channel_dim(self, input: Tensor) -> int:
        """Dimension 1; but the last for a matrix product, and for what is computed from one elementwise."""
        value = input._value
        while value.node is not None and isinstance(value.node.op, Pointwise | Reshape):
            value = max(value.node.inputs, key=lambda operand: operand.numel)
        is_product = value.node is not None and isinstance(value.node.op, Linear | MatMul | Attention)
        return len(input.shape) - 1 if len(input.shape) < 2 or is_product else 1

    def _per_channel(self, name: str, primitive: str, input: Tensor, operand: Tensor | float) -> Tensor:
        x, dim = self._floating(name, input), self._channel_dim(input)
        if isinstance(operand, numbers.Real):
            value = self._ir.literal(float(operand), x.dtype.accumulator)
        else:
            (value,) = self._own(name, operand)
        given = value.shape
        shape = (*given, *[1] * (x.ndim - dim - 1)) if len(given) == 1 else given
        if len(shape) > x.ndim or any(a not in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False)):
            raise ShapeError(
                f"{name}: {list(given)} must have one value for each channel of {list(x.shape)}, or broadcast to it"
            )
        y = self._ir.map(lambda a, b: Expr(primitive, a, b), x, self._ir.reshape(value, shape))
        return self._result(name, y, layout.preserve(input._layout))
