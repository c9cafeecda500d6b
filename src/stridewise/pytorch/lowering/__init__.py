"""From ATen's operators to ours. Each module of this package adds its rules to the table."""

import importlib
import pkgutil

from stridewise.pytorch.lowering.table import Lowered, Lowering, objection, rule_of

__all__ = ["Lowered", "Lowering", "objection", "rule_of"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
