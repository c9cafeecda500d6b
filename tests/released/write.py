"""Writes data/. Run it only with release 0.1.0's code: see README.md."""

import contextlib
import copy
import json
import os
import shutil
import tempfile

import torch
import torch.distributed as dist

import stridewise as sw
from stridewise import engines
from stridewise.cli import main
from tests.distributed.ranks import on_ranks
from tests.released import cases
from tests.released.cases import DATA


def dump(name, entries):
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text(f"{{\n{lines}\n}}\n")


def command(*arguments):
    with contextlib.suppress(SystemExit):
        main(list(map(str, arguments)))


def plans(folder):
    graph, _, _ = cases.convolution()
    configs = {" ".join(map(str, [plan.engine, *plan.knobs.values()])): plan.config for plan in graph.plans()}
    others = [engine.name for engine in engines.registered() if engine.name not in ("aten", "cpu.pointwise")]
    dump("configs.json", configs | {"split": graph.build(sw.Policy(exclude_engines=others)).config})
    best = graph.build()
    rule = {"rule_id": "first-choice", "operation": "ConvFwd", "engine": best.engine, "knob": best.knobs}
    rule |= {"input_shape": [1, 16, 12, 12], "filter_shape": [16, 16, 3, 3], "version_start": "0.1", "version_end": -1}
    dump("errata.json", {"version": 1, "rules": [rule]})
    with torch.no_grad():
        (DATA / "explain.json").write_text(sw.explain(cases.small(), torch.ones(1, 3, 8, 8)).to_json() + "\n")
    for model, x, train in cases.workloads():
        cases.results(sw.compile(model, policy=sw.Policy(tune=True, benchmark_limit=2)), x, train)
    command("cache", "export", DATA / "export.json")
    shutil.copytree(f"{folder}/plans", DATA / "cache" / "plans")


@on_ranks(2)
def checkpoints():
    saved = {}
    for name in ("optimizer", "hook"):
        model, owner, optimizer = cases.compressed(name == "hook")
        cases.train(model, optimizer, range(3))
        states = {"rank": owner.state_dict(), "all": owner.full_state_dict(), "model": model.state_dict()}
        saved[name] = copy.deepcopy(states)
        cases.train(model, optimizer, range(3, 7))
        saved[name]["final"] = model.state_dict()
    torch.save(saved, DATA / f"dgc-rank{dist.get_rank()}.pt")


if __name__ == "__main__":
    (DATA / "operators.txt").write_text("".join(f"{op!r}\n" for op in cases.operators()))
    with tempfile.TemporaryDirectory() as os.environ["STRIDEWISE_CACHE_DIR"]:
        with cases.the_same_machine():
            plans(os.environ["STRIDEWISE_CACHE_DIR"])
        checkpoints(2)
        command(*cases.BENCH, "-o", DATA / "bench.json")
