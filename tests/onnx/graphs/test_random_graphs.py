"""Random graphs. `python -m tests.onnx.graphs SEED 1` prints a seed's graph, with its fault."""

import pytest

from stridewise.onnx.table import MICROSOFT, RULES
from tests.onnx import test_fused, test_signals
from tests.onnx.graphs.cases import OPERATORS, case_of, check
from tests.onnx.graphs.draft import FLOAT32, Draft


def _sweep(seeds, folder, **settings):
    refused = 0
    for seed in seeds:
        try:
            refused += check(case_of(seed, **settings), folder) is not None
        except Exception as error:
            error.add_note(f"seed {seed}, with {settings}")
            raise
    assert refused <= 0.2 * len(seeds)


def test_every_operator_has_a_recipe():
    """But for those that onnx's reference cannot judge, which have tests of their own."""
    others = {(MICROSOFT, case[0]) for case in test_fused.CASES} | {("", name) for name in test_signals.OPERATORS}
    assert RULES.keys() - set(OPERATORS) - others == set()


def test_a_graph_that_begins_with_each_operator(tmp_path):
    _sweep(range(len(OPERATORS)), tmp_path, most_nodes=4)


def test_graphs_with_open_sizes(tmp_path):
    _sweep(range(0, len(OPERATORS), 8), tmp_path, feeds=2, most_nodes=4)


def test_open_sizes_have_names_and_differ_between_feeds():
    seen = set()
    for case in (case_of(seed, feeds=3) for seed in range(12)):
        for port in case.model.graph.input:
            for dim, size in enumerate(port.type.tensor_type.shape.dim):
                sizes = {feed[port.name].shape[dim] for feed in case.feeds}
                assert len(sizes) > 1 if size.dim_param else sizes == {size.dim_value}
                seen.add(size.dim_param)
    assert seen >= {"batch", "length", "height", "width"}


def test_a_seed_always_gives_the_same_graph():
    assert case_of(7).model == case_of(7).model


def test_a_result_that_no_judge_gave_is_wrong():
    d = Draft(0, 17, feeds=1)
    y = d.node(d.new((2, 3), FLOAT32), op="Sigmoid")
    (right,) = y.arrays
    assert y.admits([right]) and not y.admits([right + 1e-3]) and not y.admits([right.ravel()])


@pytest.mark.slow
@pytest.mark.parametrize(("first", "count", "feeds"), [(1000, 1000, 1), (5000, 200, 3)])
def test_long_sweep(tmp_path, first, count, feeds):
    _sweep(range(first, first + count), tmp_path, feeds=feeds)
