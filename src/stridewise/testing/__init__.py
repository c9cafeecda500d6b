"""Conformance checks for operators, ours or anyone's: describe one with an `OpInfo`, and `check` it."""

from stridewise import compat as _compat  # noqa: F401 (it says so if torch is missing)
from stridewise.testing.checks import CHECKS
from stridewise.testing.db import op_db
from stridewise.testing.opinfo import Database, OpInfo, skip, xfail
from stridewise.testing.report import Failure, Report, Result
from stridewise.testing.runner import check, reproduce
from stridewise.testing.samples import ErrorInput, Make, Sample
from stridewise.testing.variants import LAYOUTS

__all__ = [
    "CHECKS",
    "LAYOUTS",
    "Database",
    "ErrorInput",
    "Failure",
    "Make",
    "OpInfo",
    "Report",
    "Result",
    "Sample",
    "check",
    "op_db",
    "reproduce",
    "skip",
    "xfail",
]
