"""Sweeps over a whole database are long, so most of their cases are `slow`."""

import pytest


def a_third_quick(cases, first=0):
    """Each case is a tuple of a test's arguments, or its only one."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.slow] * (index % 3 != first))
        for index, case in enumerate(cases)
    ]
