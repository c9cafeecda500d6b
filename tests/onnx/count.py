"""`python -m tests.onnx.count [onnxruntime]`: how many of onnx's node tests on plain numbers pass as they are."""

import collections
import sys
import warnings

import numpy as np
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import stridewise as sw
from tests.onnx.test_node_cases import _array, assert_expected


def _ours(model, feed):
    results = sw.load(model)(**feed)
    return results if isinstance(results, tuple) else (results,)


def _theirs(model, feed):
    onnxruntime.set_default_logger_severity(4)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def _is_plain(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1 and x.dtype.kind in "biuf"


def verdicts(run, refusal):
    """Each test's name, and "pass", "refused", "random" or "wrong", with the reason."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        given, expected = (list(map(_array, values)) for values in case.data_sets[0])
        if not all(map(_is_plain, given + expected)):
            continue
        feed = {port.name: np.asarray(x) for port, x in zip(case.model.graph.input, given, strict=True)}
        try:
            assert_expected(case, run(case.model, feed), expected)
            yield case.name, "pass", ""
        except refusal as error:
            yield case.name, "wrong" if isinstance(error, AssertionError) else "refused", str(error)
        except AssertionError as error:
            is_random = any(word in case.name for word in ("bernoulli", "training_dropout"))
            yield case.name, "random" if is_random else "wrong", str(error)


if __name__ == "__main__":
    counts = collections.Counter()
    for name, verdict, reason in verdicts(*((_theirs, Exception) if sys.argv[1:] else (_ours, sw.Error))):
        counts[verdict] += 1
        if verdict != "pass":
            print(verdict, name, " ".join(reason.split())[:200], flush=True)
    print(f"of {counts.total()}: {dict(counts)}")
