"""How stored plans spell operators, engines' versions and targets. To change a spelling is to void users' plans.

A new operator, a new field with a default, and a new target need no entry here.
"""

import dataclasses
from typing import Any

from stridewise.codegen import TARGETS, Target
from stridewise.engines import Engine
from stridewise.ir import ops
from stridewise.ir.formula import Formula

# Release 0.1.0 stored these under its class names, and wrote these fields even at their defaults.
_RELEASED: dict[type, str] = {
    ops.Adaptive: "Adaptive count",
    ops.AvgPool: "AvgPool axes count_include_pad divisor",
    ops.AvgPoolGrad: "AvgPoolGrad forward size",
    ops.Cat: "Cat dim",
    ops.Conv: "Conv stride padding dilation groups",
    ops.ConvDgrad: "ConvDgrad stride padding dilation groups size",
    ops.ConvWgrad: "ConvWgrad stride padding dilation groups taps",
    ops.Count: "Count size",
    ops.EdgePad: "EdgePad mode padding",
    ops.Fused: "Fused anchor arity epilogue",
    ops.Linear: "Linear",
    ops.MaxPool: "MaxPool axes indices",
    ops.MaxPoolGrad: "MaxPoolGrad forward size",
    ops.Normalize: "Normalize eps statistics",
    ops.Pad: "Pad padding value",
    ops.Pointwise: "Pointwise formula dtypes compute",
    ops.Reduce: "Reduce how dims prologue",
    ops.Regroup: "Regroup parts groups",
    ops.ResampleGrad: "ResampleGrad forward size",
    ops.Upsample: "Upsample mode size align_corners scales exact_step centred",
    ops.Window: "Window taps stride padding dilation ceil_mode",
}
_ALIKE = {"not_le": "gt", "not_ge": "lt", "not_gt": "le"}  # they differ only for NaN, and so share their plans
_FIRST_REVISION = "0.1.0"  # that release stored its own number for every engine that had none


def spelled(value: Any) -> str:
    """An operator, or one of its attributes: its `kind`, then the fields not at their defaults, but for hints."""
    if type(value) is tuple:
        return f"({', '.join(map(spelled, value))}{',' * (len(value) == 1)})"
    if isinstance(value, Formula):
        terms = (term._replace(name=_ALIKE.get(term.name, term.name)) for term in value.terms)
        return repr(dataclasses.replace(value, terms=tuple(terms)))
    if not dataclasses.is_dataclass(value):
        return repr(value)
    name, *shown = _RELEASED[type(value)].split() if type(value) in _RELEASED else [getattr(value, "kind", "")]
    fields = [field for field in dataclasses.fields(value) if field.compare and "hint" not in field.metadata]
    shown += sorted(f.name for f in fields if f.name not in shown and getattr(value, f.name) != f.default)
    return f"{name}({', '.join(f'{field}={spelled(getattr(value, field))}' for field in shown)})"


def engine_version(engine: Engine) -> str:
    """What an engine's stored times and rejections hold for. It does not follow the package's version."""
    version, revision = str(getattr(engine, "version", _FIRST_REVISION)), getattr(engine, "revision", 1)
    return version if revision == 1 else f"{version}+r{revision}"


def target_name(target: Target) -> str:
    """The first target with the same registers and int8 product.

    A later one only adds candidates, so a processor that comes to prefer it keeps its tuned plans.
    """

    def essentials(target: Target) -> tuple[int, int, str | None]:
        return target.vector_bytes, target.registers, target.byte_dot

    return next((name for name, other in TARGETS.items() if essentials(other) == essentials(target)), target.name)
