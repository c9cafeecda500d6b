"""A seed's graph, and whether stridewise runs it as ONNX Runtime or onnx's reference evaluator does."""

import importlib
import random
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import defs

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.errors import UnsupportedError
from stridewise.onnx.table import OPSETS
from tests.onnx.graphs.draft import Draft
from tests.onnx.graphs.table import RECIPES
from tests.onnx.support import run, saved

for _path in Path(__file__).parent.glob("*.py"):  # these fill the table
    if not _path.stem.startswith(("_", "test_")):
        importlib.import_module(f"{__package__}.{_path.stem}")
OPERATORS = sorted(RECIPES)
_NEWEST = min(OPSETS[-1], defs.onnx_opset_version())


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: list  # of arrays by name
    outputs: list  # of `draft.Tensor`
    is_valid: bool  # did both judges run every node?


def _exists(domain, name, opset):
    if domain:
        return True
    return defs.has(name, opset) and (not defs.get_schema(name, opset).deprecated or name == "GroupNormalization")


def case_of(seed, feeds=1, most_nodes=6):
    """Successive seeds begin with each operator in turn. With 2 to 5 feeds, sizes are open and differ in each."""
    draw, first = random.Random(seed), OPERATORS[seed % len(OPERATORS)]
    opsets = [opset for opset in range(OPSETS.start, _NEWEST + 1) if _exists(*first, opset)]
    for _ in range(100):
        d = Draft(draw.getrandbits(64), draw.choice(opsets), feeds)
        with d.attempt(*first):
            RECIPES[first](d)
        if d.nodes:
            break
    assert d.nodes, f"no judge runs {first}"
    others = [key for key in OPERATORS if _exists(*key, d.opset)]
    for key in d.choices(others, k=d.randrange(most_nodes)):
        with d.attempt(*key):
            RECIPES[key](d)
    read = {name for node in d.nodes for name in node.input}
    outputs = [y for y in d.made if y.name not in read or d.chance(0.2)]
    given = [{x.name: x.arrays[i] for x in d.inputs} for i in range(feeds)]
    return Case(d.model(outputs), given, outputs, all(len(y.verdicts) == 2 for y in d.made))


def exported_for_each_feed(path, feeds):
    return [run(path, feed) for feed in feeds]


def exported_once(path, feeds):
    """With the file's sizes open. The first feed is the example, so the others may lie beyond its guards."""
    result = path.with_suffix(".stridewise")
    sw.export(path, feeds[0], result, dynamic_shapes={}, targets=host_target().name, threads=2)
    model = sw.load(result, threads=2)
    return [list(y) if isinstance(y := model(**feed), tuple) else [y] for feed in feeds]


def check(case, folder, evaluate=None):
    """None if the results are right, and the error if the graph is refused. Anything else raises.

    `evaluate` takes the file's path and the feeds, and gives a list of outputs for each.
    """
    evaluate = evaluate or (exported_once if len(case.feeds) > 1 else exported_for_each_feed)
    try:
        results = evaluate(saved(case.model, folder), case.feeds)
    except sw.Error as error:
        if case.is_valid and not isinstance(error, UnsupportedError | sw.NoPlanError):
            raise  # it calls a valid file faulty
        return error
    for y, arrays in zip(case.outputs, zip(*results, strict=True), strict=True):
        dtypes = {array.dtype for verdict in y.verdicts.values() for array in verdict}
        is_typed = arrays[0].dtype in dtypes or (y.dtype.name, arrays[0].dtype.name) == ("bfloat16", "float32")
        if not is_typed or not y.admits(arrays):
            (node,) = (node for node in case.model.graph.node if y.name in node.output)
            answers = {"stridewise": arrays, **y.verdicts}
            lines = [
                f"{who}: {[(a.dtype.name, a.shape, a.ravel()[:8]) for a in said]}" for who, said in answers.items()
            ]
            raise AssertionError("\n".join([f"{y.name} of {onnx.printer.to_text(node).strip()} is wrong", *lines]))
    return None
