"""Which torch will do. Our stride rules and our hooks in Dynamo follow one release."""

import os
import sys

SERIES = "2.14"  # as in the extra `torch`


def obstacle() -> str | None:
    """Why the torch that this process has imported cannot be used, if it cannot."""
    version = str(sys.modules["torch"].__version__)
    if version.startswith(f"{SERIES}.") or os.environ.get("STRIDEWISE_ANY_TORCH") == "1":
        return None
    return (
        f"stridewise needs torch {SERIES}, but this is torch {version}, on which strides or values may differ from "
        "eager's; the extra `torch` brings the right one. STRIDEWISE_ANY_TORCH=1 runs on this one, untested"
    )
