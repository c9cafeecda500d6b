"""Whether this process may run code that it has written to memory."""

import warnings

from stridewise.errors import StridewiseWarning
from stridewise.system import block, host

_denied = False


def may_execute() -> bool:
    """A server may give up the right after its start, so only a refusal is remembered."""
    global _denied
    if _denied:
        return False
    if block.may_execute():
        return True
    _denied = True
    warnings.warn(
        f"{host.DENIED}, so stridewise has no CPU kernels and ATen does the work. "
        "oneDNN needs that right too: set torch.backends.mkldnn.enabled = False",
        StridewiseWarning,
        stacklevel=2,
    )
    return False


def was_denied() -> bool:
    """Whether `may_execute` has met a refusal, and warned of it."""
    return _denied
