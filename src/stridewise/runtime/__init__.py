"""Runs chosen steps on torch's tensors and threads, and keeps packed weights. It knows no policy."""

from stridewise.runtime.launches import run_launches
from stridewise.runtime.program import Fit, Program, WorkspaceError
from stridewise.runtime.weights import WeightCache, WeightSet

__all__ = ["Fit", "Program", "WeightCache", "WeightSet", "WorkspaceError", "run_launches"]
