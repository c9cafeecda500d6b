"""Files that `aot_compile` wrote with release 0.1 name these modules, and torch imports them by those names."""

import importlib
import sys

for _name in ("backend", "capture", "capture.ahead_of_time", "capture.recurrent"):
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"stridewise.pytorch.{_name}")
