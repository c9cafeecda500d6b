"""Where the windows lie along one dimension: on the host, and in a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.codegen import Index, Int, Kernel, Pointer
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.loops import fixed_among
from stridewise.ir.ops import Adaptive, AvgPool, Pool, Window
from stridewise.layout.symbolic import known, minimum, same

_UNROLLED = 4  # taps


class SlideArguments(NamedTuple):
    outputs: Int
    extent: Int
    step: Int
    dilation: Int
    regular: bool = False  # and not adaptive
    taps: Int = None
    stride: Int = None
    padded: bool = False
    padding: Int = None
    counted: Int = None  # the padding that an average counts


Slides = tuple[SlideArguments, ...]


class Slide(NamedTuple):
    """A window that moves over `extent` elements, which lie `step` apart in memory."""

    window: Window | Adaptive
    extent: int
    step: int

    @property
    def outputs(self) -> int:
        return self.window.outputs(self.extent)

    @property
    def taps(self) -> int:
        """At most."""
        if isinstance(self.window, Adaptive):
            return minimum(ceil_div(self.extent, self.window.count) + 1, self.extent)
        return self.window.taps

    @property
    def dilation(self) -> int:
        return self.window.dilation if isinstance(self.window, Window) else 1

    @property
    def stride(self) -> int:
        """At most."""
        return self.window.stride if isinstance(self.window, Window) else ceil_div(self.extent, self.window.count)

    @property
    def is_whole(self) -> bool:
        w, n = self.window, self.extent
        return isinstance(w, Window) and same((w.taps, w.stride, w.padding, w.dilation), (n, n, 0, 1))

    def reach(self, outputs: int = 1) -> int:
        """How many positions so many neighbouring windows span, at most."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def arguments(self, op: Pool) -> SlideArguments:
        window = self.window
        step, dilation = (fixed_among(number, (1,)) for number in (self.step, self.dilation))
        own = SlideArguments(self.outputs, self.extent, step, dilation)
        if isinstance(window, Window):
            taps = fixed_among(window.taps, range(_UNROLLED + 1))
            own = own._replace(regular=True, taps=taps, stride=window.stride)
            if not (known(window.padding == 0) and known(self.reach(self.outputs) <= self.extent)):
                counted = window.padding * (isinstance(op, AvgPool) and op.count_include_pad)
                own = own._replace(padded=True, padding=window.padding, counted=counted)
        return own


def slides_of(op: Pool, extents: Sequence[int], steps: Sequence[int]) -> list[Slide]:
    """The fewest and plainest slides that give the same results, in the same order and with the same flat indices."""
    slides: list[Slide] = []
    for window, extent, step in zip(op.axes, extents, steps, strict=True):
        if isinstance(window, Adaptive) and known(extent % window.count == 0):
            window = Window(extent // window.count, extent // window.count)
        if isinstance(window, Window) and known(window.outputs(extent) == 1) and known(window.taps >= extent):
            window = Window(extent, extent) if same((window.padding, window.dilation), (0, 1)) else window
        slide = Slide(window, extent, step)
        if slide.is_whole and known(extent == 1):
            continue
        if slides and slide.is_whole and slides[-1].is_whole and known(slides[-1].step == extent * step):
            extent *= slides.pop().extent
            slide = Slide(Window(extent, extent), extent, step)
        slides.append(slide)
    return slides or [Slide(Window(1, 1), 1, 1)]


class Span(NamedTuple):
    """The taps of one window that lie inside the input, and this dimension's share of an average's divisor."""

    first: Any
    count: Any  # type: ignore[assignment]
    share: Any


def span_of(k: Kernel, slide: SlideArguments, output: Index) -> Span:
    extent = slide.extent
    if not slide.regular:
        first = extent * output // slide.outputs
        count = ceil_div(extent * (output + 1), slide.outputs) - first
        return Span(first, count, count)
    start, taps, dilation = slide.stride * output, slide.taps, slide.dilation
    if not slide.padded:
        return Span(start, taps, taps)
    start -= slide.padding
    skipped = ceil_div(k.max(0 - start, 0), dilation)
    count = k.min(ceil_div(extent - start, dilation), taps) - skipped
    share = k.min(start + taps, extent + slide.counted) - k.max(start, 0 - slide.counted)
    return Span(start + skipped * dilation, count, share)


def repeat(k: Kernel, count: Index, body: Callable[[Any], None]) -> None:
    """`body(0)` to `body(count - 1)`, unrolled if the count is fixed."""
    if isinstance(count, int):
        for index in range(count):
            body(index)
        return
    with k.loop(count) as index:
        body(index)


def visit(
    k: Kernel,
    slides: Slides,
    spans: Sequence[Span],
    source: Pointer,
    body: Callable[[Pointer, Any], None],
    flat: Any = 0,
    axis: int = 0,
) -> None:
    """`body(pointer, flat position)` for each tap of the product of the leading dimensions' windows."""
    if axis == len(spans):
        body(source, flat)
        return
    first, dilation, step = spans[axis].first, slides[axis].dilation, slides[axis].step
    corner, start = source + first * step, slides[axis].extent * flat + first

    def tap(index: Any) -> None:
        visit(k, slides, spans, corner + index * (dilation * step), body, start + index * dilation, axis + 1)

    repeat(k, spans[axis].count, tap)
