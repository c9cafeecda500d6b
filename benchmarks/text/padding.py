"""What it saves to leave out rows that no output reads and padded tokens, in classifiers saved with open sizes.

python benchmarks/text/padding.py [NAME ...]

Each model is exported with and without those passes, and timed on batches that are full and half filled.
"""

import functools
import statistics
import tempfile
from pathlib import Path
from typing import Annotated
from unittest import mock

import numpy as np
import torch
import transformers
import typer

import stridewise as sw
from stridewise.bench.terminal import console, figures_table
from stridewise.bench.timing import alternate, quiet_turn
from stridewise.codegen import host_target
from stridewise.ir.passes import pipeline

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
PASSES = ("with_early_picks", "without_unread_rows", "with_padding_marked")
BATCHES = {"1 × 16": [16], "8 × 128, full": [128] * 8, "8 × 128, half filled": [128, 20, 90, 41, 64, 33, 77, 59]}


class Text(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, read: str) -> None:
        super().__init__()
        self.model, self.read = model, read

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        result = self.model(ids, attention_mask=mask)[0]
        if self.read != "mean":
            return result
        weights = mask[..., None].float()
        return (result * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


MODELS = {
    "reranker": lambda: Text(transformers.BertForSequenceClassification(transformers.BertConfig(**MINILM)), "logits"),
    "mean_pooling": lambda: Text(transformers.BertModel(transformers.BertConfig(**MINILM)), "mean"),
    "every_token": lambda: Text(transformers.BertModel(transformers.BertConfig(**MINILM)), "tokens"),
}


def batch_of(lengths: list[int]) -> tuple[np.ndarray, np.ndarray]:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return mask * np.random.default_rng(0).integers(1000, 20000, mask.shape), mask


def main(names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")] = None, rounds: int = 15) -> None:
    table = figures_table("Model", "Batch", "All rows, ms", "Needed rows, ms", "Speed-up")
    example = tuple(map(torch.from_numpy, batch_of([128, 64] * 4)))
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    for name in names or MODELS:
        program = torch.export.export(MODELS[name]().eval(), example, dynamic_shapes=(sizes, sizes))
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{kind}.stridewise") for kind in ("all", "needed")]
            export = functools.partial(sw.export, program, None, targets=[host_target().name])
            with mock.patch.multiple(pipeline, **dict.fromkeys(PASSES, lambda g: g)):
                export(paths[0])
            export(paths[1])
            models = [sw.load(path) for path in paths]
            for label, lengths in BATCHES.items():
                calls = [functools.partial(model, *batch_of(lengths)) for model in models]
                np.testing.assert_allclose(calls[1](), calls[0](), atol=1e-4)
                turns = [functools.partial(quiet_turn, call, 0.03) for call in calls]
                before, after = (1e3 * statistics.median(times) for times in alternate(turns, rounds))
                table.add_row(name, label, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}×")
    console().print(table)


if __name__ == "__main__":
    typer.run(main)
