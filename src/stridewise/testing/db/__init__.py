"""The operator database. Each module of this package that has a list named `ENTRIES` adds them to it."""

import importlib
import pkgutil

from stridewise.testing.opinfo import Database

_modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
families = [module for module in _modules if hasattr(module, "ENTRIES")]
op_db = Database(info for family in families for info in family.ENTRIES)
