"""Files that `aot_compile` wrote before release 0.2 name these modules, and torch imports them by those names."""

import importlib
import sys

for _name in ("backend", "capture", "capture.ahead_of_time"):
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"stridewise.pytorch.{_name}")
