"""Makes eager's stride rules exact for open sizes.

The rules ask with `known`, and take their general path where they get no answer. That addresses the right elements, but
eager would have branched. So where strides are seen, each question gets the example's answer and leaves a guard. Dynamo
has asked nearly the same questions, so few such guards ever fail.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from stridewise.layout.space import Space


class ExactSpace(Space):
    """For a program whose caller sees the strides of its results."""

    decides = False

    def test(self, test: str, size: Any) -> Any:
        condition = super().test(test, size)
        return bool(condition) if self.decides else condition


@contextlib.contextmanager
def deciding() -> Iterator[None]:
    """Within it, every comparison of an `ExactSpace`'s sizes is a bool. Other spaces are left as they are."""
    space = Space.current()
    if not isinstance(space, ExactSpace) or space.decides:
        yield
        return
    space.decides = True
    try:
        yield
    finally:
        space.decides = False
