"""The positions of extrema."""

from stridewise.errors import DimensionError
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.indexing import counting
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.reduce import neutral
from stridewise.ir.types import DType
from stridewise.layout.symbolic import greatest, must


def extremum(
    g: Graph, how: str, x: Value, dim: int | None = None, keepdim: bool = False, last: bool = False
) -> tuple[Value, Value]:
    """The "max" or "min" and its first or `last` position. NaN is the extreme. With no `dim`, x is read as one row."""
    dims = range(x.ndim) if dim is None else [wrap(dim, x.ndim)]
    shape = [1 if d in dims else size for d, size in enumerate(x.shape) if keepdim or d not in dims]
    lines, along = (g.reshape(x, (x.numel,)), 0) if dim is None else (with_rank(g, x, 1), dims[0])
    if not must(lines.shape[along] >= 1):
        raise DimensionError(f"arg{how}: cannot reduce an empty dimension of {list(x.shape)}")
    (peak,) = reduce(g, how, [along], lambda a: a, lines, dtype=x.dtype)
    exact, choice = x.dtype.accumulator, "max" if last else "min"
    if exact is DType.float32 and greatest(lines.shape[along]) > 1 << 24:
        exact = DType.float64
    positions, other = g.cast(counting(g, lines.shape, along), exact), neutral(choice, exact)
    (found,) = reduce(
        g, choice, [along], lambda a, m, i: (a.eq(m) | a.ne(a)).where(i, other), lines, peak, positions, dtype=exact
    )
    return g.reshape(peak, shape), g.reshape(g.cast(found, DType.int64), shape)
