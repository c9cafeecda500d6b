"""The run of wanted queries or keys in a sample of a padded batch."""

from stridewise.codegen import Kernel, Value
from stridewise.engines.cpu.attention.blocks import Block, Tiling


def wanted_run(k: Kernel, flags: Block, count: Value) -> tuple[Value, Value]:
    """The first wanted row and the one after the last. They are equal if none is wanted."""
    first, stop = k.var(0), k.var(count)
    with k.forever() as leave_if:
        leave_if(stop.value <= 0)
        leave_if(flags.at(stop.value - 1).load())
        stop.value -= 1
    with k.forever() as leave_if:
        leave_if(first.value >= stop.value)
        leave_if(flags.at(first.value).load())
        first.value += 1
    return first.value, stop.value


def wanted_panel(
    k: Kernel, t: Tiling, flags: Block, y: Block, extents: tuple[Value, Value], part: Value
) -> tuple[Value, Value]:
    """`Tiling.part` of the wanted queries alone, which may have none. Each part gives zeros to some of the others."""
    (queries, width), (first, stop) = extents, wanted_run(k, flags, extents[0])
    first -= first % t.lanes  # operands of the scores are read by whole vectors
    start, count = t.part(k, queries, part)
    with k.loop(start, start + count) as row, k.when((row < first) | (row >= stop)):
        whole = width - width % t.lanes
        with k.loop(0, whole, t.lanes) as column:
            y.at(row, column).store(k.constant(0, t.element, t.lanes), y.across)
        with k.loop(whole, width) as column:
            y.at(row, column).store(0)
    start, count = t.part(k, k.max(stop - first, 1), part)
    return first + start, k.select(stop > first, k.max(count, 0), 0)
