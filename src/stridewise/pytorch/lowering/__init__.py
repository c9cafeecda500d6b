"""From ATen's operators to ours. Each module of this package adds its rules to the table."""

import importlib
import pkgutil

from stridewise.pytorch.lowering.table import Lowered, Lowering, objection, rule_of

__all__ = ["Lowered", "Lowering", "objection", "rule_of"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
