"""Runs chosen steps on torch's tensors and threads, and keeps packed weights. It knows no policy."""

from stridewise.runtime.launches import run_launches
from stridewise.runtime.program import NonFinite, Program, WorkspaceError
from stridewise.runtime.weights import WeightCache, WeightSet

__all__ = ["NonFinite", "Program", "WeightCache", "WeightSet", "WorkspaceError", "run_launches"]
