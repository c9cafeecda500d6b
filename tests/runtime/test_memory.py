"""Memory that outlasts a call."""

import os
import sys

import pytest

from stridewise.errors import AllocationError
from stridewise.runtime.memory import allocate_lasting


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and huge pages")
def test_an_arena_starts_on_a_huge_page_and_is_not_shared_with_a_forked_child():
    arena = allocate_lasting(3 << 20, "cpu").numpy()
    assert (arena.ctypes.data % (2 << 20), arena.size) == (0, 3 << 20)
    arena[-1] = 1
    if (child := os.fork()) == 0:
        arena[-1] = 2
        os._exit(0)
    assert (os.waitpid(child, 0)[1], arena[-1]) == (0, 1)


def test_an_arena_past_the_address_space_is_an_error():
    with pytest.raises(AllocationError, match="cannot allocate"):
        allocate_lasting(1 << 60, "cpu")
