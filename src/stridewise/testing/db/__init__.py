"""The operator database. Each module of this package that has a list named `ENTRIES` adds them to it."""

import importlib
import pkgutil

from stridewise.testing.opinfo import Database

op_db = Database(
    info
    for module in pkgutil.walk_packages(__path__, f"{__name__}.")
    for info in getattr(importlib.import_module(module.name), "ENTRIES", ())
)
