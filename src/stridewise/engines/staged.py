"""A host procedure whose work on constant weights can be done ahead of the calls."""

from collections.abc import Hashable
from dataclasses import dataclass

from stridewise.engines.procedure import Host


@dataclass(frozen=True, eq=False, kw_only=True)
class Staged(Host):
    """A host step that may also be run in two stages, of which the first reads only constant inputs.

    `prepare` turns the inputs numbered `reads` into `size` bytes, and `rest` takes those as one more input. Two steps
    with the same `identity` prepare the same bytes from the same inputs.
    """

    reads: tuple[int, ...]
    size: int
    prepare: Host
    rest: Host
    identity: Hashable
