"""ONNX's own node tests: every one whose nodes are all in our table.

An input that a rule must know, or whose type only a weight may have, is stored in the file as an initializer.
`pytest -m slow -s` on this file runs them all, and prints the counts.
"""

import collections
import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import stridewise as sw
from stridewise.errors import UnsupportedError
from stridewise.onnx import OnnxModel
from stridewise.onnx.definitions import DEFINED
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import RULES
from stridewise.onnx.tensors import DTYPES
from tests.onnx.support import run, saved

# The tolerances are those of ONNX's own runner, but here: its float16 results are rounded where we keep float32.
_ROUNDED_AT_EACH_NODE = {"test_attention_4d_causal_fp16_expanded": 2**-9}
# These expect 1.9e-7, from NumPy's transform in float32, where the answer is 0. They are held to float64's result.
_EXPECT_THEIR_OWN_ROUNDING = {"test_dft_inverse", "test_dft_inverse_opset19"}


def _nodes(graph):
    """With those of its branches, in an order in which they can run."""
    for node in graph.node:
        yield from (inner for attribute in node.attribute for inner in _nodes(attribute.g))
        yield node


@functools.cache
def _all_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def _cases():
    """But for those that expect NumPy's own random numbers."""
    found = [case for case in _all_cases() if "bernoulli" not in case.name]
    return [case for case in found if all((n.domain, n.op_type) in RULES for n in _nodes(case.model.graph))]


@pytest.mark.parametrize("op", DEFINED)
def test_an_operator_that_runs_by_its_definition(op):
    case = next(case for case in _all_cases() if [node.op_type for node in case.model.graph.node] == [op])
    given, expected = (list(map(_array, values)) for values in case.data_sets[0])
    results = sw.load(case.model)(*map(np.asarray, given))
    assert_expected(case, results if isinstance(results, tuple) else [results], expected)


def _must_be_stored(graph):
    """The inputs from whose values, and not merely shapes, something follows that a rule must know."""
    needed = set()
    for node in reversed(list(_nodes(graph))):
        feeds = needed.intersection(node.output) and node.op_type not in ("Shape", "Size")
        needed.update(x for i, x in enumerate(node.input) if feeds or RULES["", node.op_type].needs_known(i))
    weights = {node.input[0] for node in graph.node if node.input and RULES["", node.op_type].widens}
    weights |= {name for node in graph.node if node.op_type == "DequantizeLinear" for name in node.input}
    return needed | {x.name for x in graph.input if x.name in weights and x.type.tensor_type.elem_type not in DTYPES}


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def _folded(path, inputs):
    traced, g = OnnxModel(path).trace([]), Reading()
    g.arrays, g.literals = dict(traced.weights), traced.graph.literals
    return [g.array(y) for y, _ in traced.graph.outputs]


def assert_expected(case, results, expected):
    for got, want in zip(results, map(np.asarray, expected), strict=True):
        is_widened = (want.dtype.name, got.dtype.name) == ("bfloat16", "float32")  # as a saved model gives it
        assert got.shape == want.shape and (got.dtype == want.dtype or is_widened)
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
        else:
            rtol = 2**-6 if want.dtype.name == "bfloat16" else _ROUNDED_AT_EACH_NODE.get(case.name, case.rtol)
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, case.atol)


def outcome(case, folder, evaluate, store_all=False):
    """None if it passes, and the message if it is refused. A wrong answer raises."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given, expected = (list(map(_array, values)) for values in case.data_sets[0])
    if case.name in _EXPECT_THEIR_OWN_ROUNDING:
        exact = np.fft.ifft(given[0].astype(np.float64) @ [1, 1j], axis=1)
        expected = [np.stack([exact.real, exact.imag], axis=-1).astype(np.float32)]
    inputs, stored = {}, _must_be_stored(model.graph)
    for port, x in zip(model.graph.input, given, strict=True):
        if isinstance(x, np.ndarray | np.generic) and (store_all or port.name in stored):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), port.name))
        else:
            inputs[port.name] = np.asarray(x) if isinstance(x, np.generic) else x
    try:
        OnnxModel(path := saved(model, folder))
        results = evaluate(path, inputs)
    except UnsupportedError as refusal:
        return str(refusal)
    assert_expected(case, results, expected)
    return None


def _tally(cases, folder, evaluate, store_all=False):
    refused, wrong = {}, {}
    for case in cases:
        try:
            if message := outcome(case, folder, evaluate, store_all):
                refused[case.name] = message
        except Exception as error:
            wrong[case.name] = repr(error)[:400]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    return refused


def _assert_refused_for_their_types(refused):
    """Or for dropout in training, a pool whose divisor runtimes disagree on, or opset 8's batched `Scan`."""
    causes = "no kernels for the type|drops at random|runtimes disagree on its divisor|its form in opset 8"
    assert {name: message for name, message in refused.items() if not re.search(causes, message)} == {}


def _plain(cases):
    return [case for case in cases if "_expanded" not in case.name]


def test_each_operator_and_a_third_of_the_cases_give_the_expected_results(tmp_path):
    plain = _plain(_cases())
    first = {case.model.graph.node[0].op_type: case for case in reversed(plain)}
    cases = {case.name: case for case in (*first.values(), *plain[::3])}
    _assert_refused_for_their_types(_tally(cases.values(), tmp_path, run))


def test_folding_gives_the_expected_results(tmp_path):
    refused = _tally(_plain(_cases()), tmp_path, _folded, store_all=True)
    assert not refused.keys() & {"test_gather_negative_indices", "test_slice_neg_steps", "test_mod_mixed_sign_int64"}


@pytest.mark.slow
def test_kernels_give_the_expected_results(tmp_path):
    cases = _cases()
    refused = _tally(cases, tmp_path, run)
    reasons = collections.Counter(message.splitlines()[1].rpartition(": ")[2] for message in refused.values())
    print(*(f"{count:4} {reason}" for reason, count in reasons.most_common()), sep="\n")
    for title, group in (("all", cases), ("without the expanded functions", _plain(cases))):
        count = sum(case.name in refused for case in group)
        print(f"{title}: {len(group) - count} of {len(group)} pass, {count} are refused, none is wrong")
    _assert_refused_for_their_types(refused)
