"""Engines: each offers candidates for a problem, or declines with a reason. Only the planner ranks them."""

from stridewise.engines.procedure import Call, Host, Native, Procedure
from stridewise.engines.protocol import API_VERSION, ATEN, Candidate, Declined, Engine, Problem, TensorSpec
from stridewise.engines.registry import register, registered, unregister

__all__ = [
    "API_VERSION",
    "ATEN",
    "Call",
    "Candidate",
    "Declined",
    "Engine",
    "Host",
    "Native",
    "Problem",
    "Procedure",
    "TensorSpec",
    "register",
    "registered",
    "unregister",
]
