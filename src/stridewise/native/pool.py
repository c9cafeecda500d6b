"""The threads that run an image."""

from typing import Protocol


class Pool(Protocol):
    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        """Call the C function `function(argument)` without the GIL, once on each thread, and wait for all.

        Any number from 1 to `threads` will do, in any order. Several callers may be here at once.
        """
