"""Recurrent layers: ONNX files against ONNX Runtime, and a compiled CRNN against eager.

    python benchmarks/recurrent.py [--only TEXT] [--silero silero_vad.onnx]

Silero's detector is `silero_vad/data/silero_vad.onnx` in the package `silero-vad`. Files keep their sizes open.
"""

import argparse
import functools
import io
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import stridewise as sw
from stridewise.bench.timing import alternate, quiet_turn, retain_freed_memory

Calls = tuple[Callable[[], object], Callable[[], object]]  # ours, and the peer's
# The layer's class, inputs, cells, layers and directions; and the batches and lengths.
LAYERS = [
    (nn.LSTM, 64, 128, 2, 2, [(1, 40), (4, 40), (32, 100)]),
    (nn.LSTM, 256, 256, 2, 2, [(1, 100), (16, 100)]),
    (nn.GRU, 128, 128, 2, 2, [(1, 100), (16, 100)]),
    (nn.LSTM, 256, 256, 1, 1, [(1, 100)]),
    (nn.LSTM, 512, 512, 1, 1, [(1, 100), (4, 100)]),
]


class Crnn(nn.Module):
    """Shi, Bai and Yao's reader of text lines, which are 32 pixels high."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        pools = {0: (2, 2), 1: (2, 2), 3: (2, 1), 5: (2, 1)}
        for n, (inputs, outputs) in enumerate(zip((1, *channels), channels, strict=False)):
            layers += [nn.Conv2d(inputs, outputs, *((2,) if n == 6 else (3, 1, 1))), nn.BatchNorm2d(outputs), nn.ReLU()]
            layers += [nn.MaxPool2d(pools[n])] if n in pools else []
        self.features, self.head = nn.Sequential(*layers), nn.Linear(512, 37)
        self.lstm = nn.LSTM(channels[-1], 256, 2, bidirectional=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0])


def opened(data: bytes) -> Callable[..., Calls]:
    options, threads = onnxruntime.SessionOptions(), torch.get_num_threads()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    ours, peer = sw.load(data, threads), onnxruntime.InferenceSession(data, options)
    return lambda **feed: (lambda: ours(**feed), lambda: peer.run(None, feed))


def layer_file(kind: type[nn.RNNBase], inputs: int, cells: int, layers: int, directions: int) -> bytes:
    layer, data = kind(inputs, cells, layers, bidirectional=directions == 2).eval(), io.BytesIO()
    axes = {"x": {0: "length", 1: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (torch.zeros(9, 1, inputs),), data, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return data.getvalue()


def cases(only: str, silero: Path | None) -> Iterator[tuple[str, str, Calls]]:
    noise = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    for kind, inputs, cells, layers, directions, shapes in LAYERS:
        if only in (name := f"{layers} × {'bi' * (directions - 1)}{kind.__name__}, {inputs} to {cells}"):
            calls = opened(layer_file(kind, inputs, cells, layers, directions))
            for batch, length in shapes:
                yield f"{name} | {batch} × {length}", "ONNX Runtime", calls(x=noise((length, batch, inputs)))
    if silero and only in "Silero":
        frame = {"input": noise((1, 576)) / 10, "state": noise((2, 1, 128)) / 10, "sr": np.array(16000)}
        yield "Silero | one frame", "ONNX Runtime", opened(silero.read_bytes())(**frame)
    for name, channels in (("CRNN", (64, 128, 256, 256, 512, 512, 512)), ("light CRNN", (8, 16, 32, 32, 64, 64, 64))):
        if only in name:
            model = Crnn(channels).eval()
            fast = sw.compile(model, sw.Policy(fallback=False), dynamic=False)
            for x in (torch.randn(batch, 1, 32, 256) for batch in (1, 8)):
                yield (
                    f"{name} | {len(x)} × 32 × 256",
                    "eager",
                    (functools.partial(fast, x), functools.partial(model, x)),
                )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the models whose name contains this text")
    parser.add_argument("--silero", type=Path, help="the detector's file")
    parser.add_argument("--rounds", type=int, default=7, help="for each case; 0 only checks the results")
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    retain_freed_memory()
    print(f"{torch.get_num_threads()} threads\n\n| Model | Input | Peer | Ours, ms | Peer's, ms | Ratio |")
    print("|---|---|---|--:|--:|--:|")
    for label, peer, calls in cases(options.only, options.silero):
        torch.testing.assert_close(*(call() for call in calls), rtol=1e-4, atol=1e-4)
        if options.rounds:
            turns = [functools.partial(quiet_turn, call, 0.04) for call in calls]
            ours, theirs = (1e3 * statistics.median(times) for times in alternate(turns, options.rounds))
            print(f"| {label} | {peer} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
