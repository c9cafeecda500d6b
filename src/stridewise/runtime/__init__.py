"""Runs chosen steps: linking, the arena, packed weights, threads. It knows no policy."""

from stridewise.runtime.link import run_launches
from stridewise.runtime.program import NonFinite, Program, WorkspaceError
from stridewise.runtime.steps import Placed, Role, Step, Storage
from stridewise.runtime.weights import WeightCache, WeightSet

__all__ = [
    "NonFinite",
    "Placed",
    "Program",
    "Role",
    "Step",
    "Storage",
    "WeightCache",
    "WeightSet",
    "WorkspaceError",
    "run_launches",
]
