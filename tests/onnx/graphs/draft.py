"""A random ONNX graph as it grows. Both judges run each node as it is added, and one that neither runs is dropped."""

import contextlib
import copy
import random
import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from stridewise.onnx.table import RULES
from stridewise.onnx.tensors import DTYPES, type_name
from tests.onnx.support import session_of

TYPES = {f"tensor({type_name(code)})": helper.tensor_dtype_to_np_dtype(code) for code in DTYPES}
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}  # attributes are only float32
# The specification does not say what these make of NaN and infinity, and runtimes differ.
_FINITE_ONLY = re.compile("Cast|Quantize|Pool|Resize|Upsample|GridSample|LogSoftmax|Hardmax|Attention|Conv")
_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 17)
_MOST_ELEMENTS = 20_000


class Unfit(Exception):
    """What was drawn makes no valid node."""


class Open(tuple):
    """A size that differs between feeds: what it is in each."""


def least(size):
    return min(size) if isinstance(size, Open) else size


def is_float(dtype):
    return dtype.name in TOLERANCES


def is_close(got, want, tolerance, slack=0):
    """Floats may be off by `tolerance` of the largest or of 1, and integers by `slack`."""
    if got.shape != want.shape:
        return False
    if not is_float(want.dtype):
        return bool((abs(got.astype(np.int64) - want.astype(np.int64)) <= slack).all())
    got, want = got.astype(np.float64), want.astype(np.float64)
    return np.allclose(got, want, 0, tolerance * abs(want[np.isfinite(want)]).max(initial=1), equal_nan=True)


@dataclass(eq=False)
class Tensor:
    name: str
    verdicts: dict  # by judge, an array for each feed
    exact: bool = True  # will every runtime give these very numbers?
    tolerance: float = 0  # the widest on the way here
    slack: int = 0

    @property
    def is_agreed(self):
        pairs = (zip(verdict, self.arrays, strict=True) for verdict in self.verdicts.values())
        return all(a.dtype == b.dtype and is_close(a, b, self.tolerance) for pair in pairs for a, b in pair)

    @property
    def arrays(self):
        return next(iter(self.verdicts.values()))

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shape(self):
        columns = zip(*(x.shape for x in self.arrays), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else Open(sizes) for sizes in columns)

    @property
    def ndim(self):
        return self.arrays[0].ndim

    def admits(self, arrays):
        """Whether some judge gave these results."""
        return any(
            all(is_close(a, b, self.tolerance, self.slack) for a, b in zip(arrays, verdict, strict=True))
            for verdict in self.verdicts.values()
        )


class Draft(random.Random):
    """With more than one feed, inputs leave their batch, length, height and width open, under those names."""

    def __init__(self, seed, opset, feeds):
        super().__init__(seed)
        self.opset, self.feeds, self.numbers = opset, feeds, np.random.default_rng(seed)
        self.nodes, self.inputs, self.stored, self.made, self._usable = [], [], [], [], []
        self.op, self.domain, self._count = "", "", 0
        self._has_zeros, self._is_wild = self.chance(0.15), self.chance(0.2)
        ranges = {"batch": range(1 - self._has_zeros, 6), "length": range(1, 24), "height": range(1, 14)}
        ranges["width"] = range(1, 20)
        self._names = {Open(self.sample(sizes, feeds)): name for name, sizes in ranges.items() if feeds > 1}

    def chance(self, probability=0.5):
        return self.random() < probability

    def maybe(self, *choices):
        """One of them, or None, which leaves an attribute or an input out."""
        return self.choice([None, *choices])

    def axis(self, ndim):
        if not ndim:
            raise Unfit
        return self.randrange(-ndim * (self.opset >= 11), ndim)

    def axes(self, ndim):
        """At least one, and distinct."""
        dims = self.sample(range(ndim), self.randint(min(ndim, 1), ndim))
        return [dim - ndim * (self.opset >= 11 and self.chance()) for dim in dims]

    def size(self):
        return 0 if self._has_zeros and self.chance(0.2) else self.choice(_SIZES)

    def shape(self, rank, fixed=()):
        roles = {1: ["length"], 2: ["batch", ""], 3: ["batch", "", "length"]}.get(rank)
        roles = roles or ["batch", *[""] * (rank - 3), "height", "width"][:rank]
        if rank == 3 and self.chance():
            roles = ["batch", "length", ""]
        sizes = {name: size for size, name in self._names.items()}
        is_open = [role in sizes and dim not in fixed and dim - rank not in fixed for dim, role in enumerate(roles)]
        return tuple(sizes[r] if o and self.chance(0.85) else self.size() for r, o in zip(roles, is_open, strict=True))

    def broadcasting(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(1 if self.chance(0.3) else size for size in shape[self.choice([0, self.randint(0, len(shape))]) :])

    def dtype(self, position=0):
        """One that the operator at hand takes there."""
        formals = defs.get_schema(self.op, self.opset).inputs
        allowed = [dtype for name, dtype in TYPES.items() if name in formals[min(position, len(formals) - 1)].types]
        return FLOAT32 if FLOAT32 in allowed and self.chance(0.55) else self.choice(allowed)

    def _name(self):
        self._count += 1
        return f"t{self._count}"

    def constant(self, array):
        tensor = Tensor(self._name(), {"given": [np.asarray(array)] * self.feeds})
        self.stored.append(tensor)
        return tensor

    def sizes(self, array):
        """Mostly a constant, and else an input that has these values in every feed."""
        if self.chance(0.6):
            return self.constant(array)
        self.inputs.append(Tensor(self._name(), {"given": [np.asarray(array)] * self.feeds}))
        return self.inputs[-1]

    def _values(self, shape, dtype, low, high):
        """Floats are quarters, so that they hold ties and zeros, and their sums are exact in any order.

        A wild graph also has floats that are not finite, and integers from the whole of their range.
        """
        is_wild = self._is_wild and low is None and not _FINITE_ONLY.search(self.op)
        if is_float(dtype):
            low, high = -3 if low is None else low, 3 if high is None else high
            quarters = self.numbers.integers(int(4 * low), int(4 * high) + 1, shape) / 4
            special = self.numbers.choice([np.nan, np.inf, -np.inf, -0.0, 100, -100], shape)
            return np.where(self.numbers.random(shape) < 0.1 * is_wild, special, quarters).astype(dtype)
        ends = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        ends = ends if dtype.itemsize == 1 or (is_wild and "Reduce" not in self.op) else (-9, 9)
        low, high = ends[0] if low is None else max(low, ends[0]), ends[1] if high is None else high
        return self.numbers.integers(low, high, shape, endpoint=True).astype(dtype)

    def new(self, shape, dtype, low=None, high=None, stored=0.4):
        """An input, or with the probability `stored` a constant."""
        shapes = [[size[i] if isinstance(size, Open) else size for size in shape] for i in range(self.feeds)]
        if max(np.prod(each) for each in shapes) > _MOST_ELEMENTS:
            raise Unfit
        arrays = [np.asarray(self._values(each, np.dtype(dtype), low, high)) for each in shapes]
        if self.chance(stored) and not any(isinstance(size, Open) for size in shape):
            return self.constant(arrays[0])
        self.inputs.append(Tensor(self._name(), {"given": arrays}))
        return self.inputs[-1]

    def tensor(self, ranks=range(5), fixed=(), exact=False, dtype=None):
        """Mostly an earlier result. The sizes of the dimensions `fixed` are not open."""
        dtype = self.dtype() if dtype is None else np.dtype(dtype)
        fit = [x for x in self._usable if x.dtype == dtype and x.ndim in ranks and (x.exact or not exact)]
        fit = [x for x in fit if not any(isinstance(x.shape[dim], Open) for dim in fixed if dim < x.ndim)]
        if fit and self.chance(0.85):
            return self.choice([fit[-1], self.choice(fit)])
        return self.new(self.shape(self.choice(ranks), fixed), dtype, stored=0.25)

    def beside(self, x, exact=False):
        """Another operand of an elementwise operator."""
        same = [y for y in self._usable if (y.dtype, y.shape) == (x.dtype, x.shape) and (y.exact or not exact)]
        return self.choice(same) if same and self.chance(0.3) else self.new(self.broadcasting(x.shape), x.dtype)

    def _spelled(self, op, operands, settings):
        """Each setting becomes an attribute or a constant input, as the opset has it, or else is left out."""
        if self.domain:
            return list(operands), {name: value for name, value in settings.items() if value is not None}
        schema, inputs, attributes = defs.get_schema(op, self.opset), dict(enumerate(operands)), {}
        formals = [formal.name for formal in schema.inputs]
        for name, value in settings.items():
            if value is not None and name in schema.attributes:
                attributes[name] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            elif value is not None and name in formals:
                array = np.array(value, INT64) if isinstance(value, list) else value
                place = formals.index(name)
                given = self.sizes if RULES["", op].needs_sizes(place) else self.constant
                inputs[place] = value if isinstance(value, Tensor) else given(array)
        count = max((position + 1 for position, x in inputs.items() if x is not None), default=0)
        return [inputs.get(position) for position in range(count)], attributes

    def node(self, *operands, op=None, outputs=(True,), exact=False, slack=0, captured=(), **settings):
        """Add the operator at hand, or `op`, and give its first result. `outputs` says which have names.

        It is `exact` if it adds no rounding error to quarters. Quantised results may be off by `slack`.
        """
        op = op or self.op
        if not self.domain and not defs.has(op, self.opset):
            raise Unfit
        operands, attributes = self._spelled(op, operands, settings)
        names = [self._name() if is_named else "" for is_named in outputs]
        node = helper.make_node(op, [x.name if x else "" for x in operands], names, domain=self.domain)
        for name, value in attributes.items():
            kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        read = list(dict.fromkeys(filter(None, [*operands, *captured])))
        if not all(x.is_agreed for x in read):
            raise Unfit
        results = [Tensor(name, {}, slack=slack) for name in filter(None, names)]
        self._judge(node, read, results)
        for y in results:
            y.tolerance = max(max(TOLERANCES.get(x.dtype.name, 0), x.tolerance) for x in (y, *read))
            wide = np.concatenate([array.astype(np.float64).ravel() for array in y.arrays])
            if is_float(y.dtype):
                are_quarters = ((wide * 4 == np.rint(wide * 4)) & (abs(wide) < 32)).all()  # which any float type holds
                y.exact = exact and all(x.exact for x in read) and are_quarters
            if y.is_agreed and not slack and (abs(wide) < (50 if is_float(y.dtype) else 256)).all():
                self._usable.append(y)
        self.nodes.append(node)
        self.made += results
        return results[0]

    def _judge(self, node, read, results):
        node, given = copy.deepcopy(node), [x for x in read if x not in self.stored]
        while not node.output[-1]:  # this means the same, and ONNX Runtime's batch norm would crash
            node.output.pop()
        model = self._model([node], given, [x for x in read if x in self.stored], results)
        feeds = [{x.name: x.arrays[i] for x in given} for i in range(self.feeds)]
        judges = {"ONNX Runtime": session_of, "the reference": ReferenceEvaluator}
        if node.op_type == "Einsum" and not all(array.size for x in read for array in x.arrays):
            del judges["ONNX Runtime"]  # which would divide by zero, and end the process
        for judge, start in judges.items():
            # Each lacks some operators and types, and says so with exceptions of every kind.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                session = start(model)
                answers = [list(map(np.asarray, session.run(None, feed))) for feed in feeds]
                for y, arrays in zip(results, list(zip(*answers, strict=True)), strict=True):
                    y.verdicts[judge] = arrays
        for y in results:
            if not y.verdicts or y.dtype not in TYPES.values() or len({x.ndim for x in y.arrays}) > 1:
                raise Unfit
            if max(x.size for x in y.arrays) > _MOST_ELEMENTS:
                raise Unfit

    def _declared(self, x):
        sizes = [self._names.setdefault(n, f"size{len(self._names)}") if isinstance(n, Open) else n for n in x.shape]
        return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), sizes)

    def _model(self, nodes, inputs, stored, outputs):
        graph = helper.make_graph(
            nodes,
            "random",
            map(self._declared, inputs),
            [helper.make_empty_tensor_value_info(y.name) for y in outputs],
            [numpy_helper.from_array(x.arrays[0], x.name) for x in stored],
        )
        opsets = {"": self.opset} | {node.domain: 1 for node in nodes if node.domain}
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()])

    def model(self, outputs):
        return self._model(self.nodes, self.inputs, self.stored, outputs)

    @contextlib.contextmanager
    def attempt(self, domain, op):
        """Add a node, with whatever leads up to it, or nothing."""
        self.domain, self.op = domain, op
        lists = self.nodes, self.inputs, self.stored, self.made, self._usable
        lengths = list(map(len, lists))
        try:
            yield
        except Unfit:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
