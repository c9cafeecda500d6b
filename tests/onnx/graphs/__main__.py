"""`python -m tests.onnx.graphs FIRST COUNT` judges the graphs of so many seeds, and prints each fault."""

import argparse
import collections
import sys
import tempfile
import traceback
from pathlib import Path

import onnx

from tests.onnx.graphs.cases import case_of, check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--feeds", type=int, default=1, help="more than one leaves sizes open")
    parser.add_argument("--nodes", type=int, default=6, help="the most that are drawn for a graph")
    arguments = parser.parse_args()
    refusals, wrong = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.count):
            case = case_of(seed, arguments.feeds, arguments.nodes)
            try:
                if error := check(case, Path(folder)):
                    refusals[f"{type(error).__name__}: {str(error).rpartition(': ')[2]}"] += 1
            except Exception as error:
                wrong += 1
                print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
                if arguments.count == 1:
                    print(onnx.printer.to_text(case.model), traceback.format_exc())
    print(*(f"{count:5} {reason}" for reason, count in refusals.most_common()), sep="\n")
    print(f"{arguments.count - wrong - refusals.total()} right, {refusals.total()} refused, {wrong} wrong")
    return bool(wrong)


sys.exit(main())
