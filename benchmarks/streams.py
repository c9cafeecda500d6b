"""Compiled models whose shapes change at every call, against eager. The weights are random.

    python benchmarks/streams.py [sentences|generate|new|memory]...

sentences   MiniLM on a stream of short queries and padded batches
generate    distilgpt2's `generate`, with a compiled `forward`
new         what a shape costs the first time, more than the second
memory      what 1,000 shapes add after the largest
"""

import argparse
import copy
import itertools
import statistics
import time

import numpy as np
import torch
import transformers
from memory import resident_mib

import stridewise as sw
from stridewise.bench.timing import race, retain_freed_memory

rng = np.random.default_rng(0)


def minilm() -> torch.nn.Module:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return transformers.BertModel(config).eval()


def padded(lengths: np.ndarray) -> dict[str, torch.Tensor]:
    mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).long()
    return {
        "input_ids": torch.randint(1000, 20000, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": 0 * mask,
    }


def compared(eager, ours, rounds: int) -> str:
    theirs, mine = race([eager, ours], rounds, seconds=0)
    return f"eager {1e3 * theirs:.0f} ms, stridewise {1e3 * mine:.0f} ms: {theirs / mine:.2f}x"


def sentences() -> str:
    model = minilm()
    fast = sw.compile(model, dynamic=True)
    stream = [
        padded(rng.integers(5, 40, 1) if rng.random() < 0.7 else rng.integers(20, 200, rng.integers(2, 9)))
        for _ in range(40)
    ]
    for feed in stream[:10]:
        torch.testing.assert_close(fast(**feed)[0], model(**feed)[0], rtol=1e-4, atol=1e-4)
    return compared(lambda: [model(**feed)[1] for feed in stream], lambda: [fast(**feed)[1] for feed in stream], 3)


def generate() -> str:
    """Each prompt has another length, and so has each step's cache."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).eval()
    fast = copy.deepcopy(model)
    fast.forward = sw.compile(fast.forward, dynamic=True)

    def text(net, length: int) -> torch.Tensor:
        prompt = torch.arange(100, 100 + length)[None]
        mask = torch.ones_like(prompt)
        return net.generate(prompt, attention_mask=mask, min_new_tokens=32, max_new_tokens=32, pad_token_id=0)

    assert torch.equal(text(fast, 9), text(model, 9))
    theirs, ours = itertools.count(10, 32), itertools.count(10, 32)
    return compared(lambda: text(model, next(theirs)), lambda: text(fast, next(ours)), 3)


def new() -> str:
    """Each length is called twice in a row."""
    retain_freed_memory()
    fast = sw.compile(minilm(), dynamic=True)
    fast(**padded(np.array([100])))

    def seconds(length: int) -> float:
        feed = padded(np.array([length]))
        started = time.perf_counter()
        fast(**feed)
        return time.perf_counter() - started

    extra = [seconds(length) - seconds(length) for length in range(2, 64)]
    return f"MiniLM, the median of {len(extra)} lengths: {1e3 * statistics.median(extra):+.3f} ms"


def memory() -> str:
    fast = sw.compile(minilm(), dynamic=True)
    shapes = [(batch, length) for batch in range(2, 7) for length in range(2, 203)][::-1]
    for count, (batch, length) in enumerate(shapes[:1001]):
        fast(**padded(np.full(batch, length)))
        if count == 0:
            before = resident_mib()
    return f"MiniLM: {resident_mib() - before:+.1f} MiB"


CASES = {case.__name__: case for case in (sentences, generate, new, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*CASES])
    with torch.no_grad():
        for name in parser.parse_args().cases:
            torch.compiler.reset()
            print(f"{name}: {CASES[name]()}", flush=True)
