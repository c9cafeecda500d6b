"""Every use of a private torch API, one module per topic. Importing any of them checks torch's version."""

from stridewise import optional, torch_version
from stridewise.errors import UnsupportedError

optional.require("torch", "this part of stridewise", "torch")
if _obstacle := torch_version.obstacle():
    raise UnsupportedError(_obstacle)
