"""ONNX Runtime's fused operators give what it gives, with the batch and the length open."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.onnx.table import MICROSOFT
from tests.onnx.support import assert_close, model_of, node, on_onnxruntime, random, saved

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels for this platform")
U8, I8, I32 = np.uint8, np.int8, np.int32


def ints(low, high, *shape, dtype=I32):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def fed(*shape, seed=1):
    """An input of floats. "n" is the batch, "t" the length, and "p" the length of the past."""
    return shape, lambda sizes: random(*(sizes.get(size, size) for size in shape), seed=seed)


def fed_ints(low, high, *shape, dtype=I32):
    return shape, lambda sizes: ints(low, sizes.get(high, high) + 1, *(sizes.get(s, s) for s in shape), dtype=dtype)


X, ROW, JOINT = fed("n", "t", 16), random(16), (random(16, 48) / 4, random(48))
KEPT = ("n", "t"), lambda sizes: (np.arange(sizes["t"]) <= 2 * np.c_[: sizes["n"]]).astype(I32)
STEPS, IDS = fed_ints(0, 127, "n", "t", 16, dtype=U8), (fed_ints(0, 29, "n", "t"), fed_ints(0, 1, "n", "t"))
TABLES, ANGLES = (30, 2 * 20, 2), (np.cos(random(40, 4)), np.sin(random(40, 4)))
BYTES, SCALE = ints(-60, 60, 16, 48, dtype=I8), np.float32(0.01)
BY_HEAD = [fed("n", 2, "p", 8, seed=seed) for seed in (2, 3)]
# The operator, its inputs, its attributes and its outputs. An array is a constant.
CASES = [
    ("Gelu", [X], {}, "y"),
    ("BiasGelu", [X, ROW], {}, "y"),
    ("FastGelu", [X, ROW], {}, "y"),
    ("QuickGelu", [X], {"alpha": 1.3}, "y"),
    ("LayerNormalization", [X, ROW, ROW], {"epsilon": 1e-3}, "y"),
    ("SimplifiedLayerNormalization", [X, ROW], {}, "y"),
    ("SkipLayerNormalization", [X, fed("n", "t", 16, seed=2), ROW, -ROW, 2 * ROW], {}, "y,,,sum"),
    ("SkipSimplifiedLayerNormalization", [X, fed(1, "t", 16, seed=2), ROW], {"epsilon": 1e-5}, "y"),
    ("EmbedLayerNormalization", [*IDS, *(random(rows, 16) for rows in TABLES), ROW, -ROW, KEPT], {}, "y,count,sum"),
    (
        "EmbedLayerNormalization",
        [IDS[0], None, random(30, 16), random(40, 16), None, ROW, ROW, None, fed_ints(0, 39, 1, "t")],
        {},
        "y,count",
    ),
    (
        "QEmbedLayerNormalization",
        [*IDS, *(ints(0, 255, *s, dtype=U8) for s in ((30, 16), (40, 16), (2, 16), (16,), (16,))), KEPT]
        + [SCALE * n for n in range(1, 6)]
        + [U8(100 + n) for n in range(5)],
        {},
        "y,count",
    ),
    ("FusedMatMul", [X, fed("n", "t", 16, seed=2)], {"alpha": 0.5, "transB": 1}, "y"),
    ("FusedMatMul", [fed(3, "n", "t"), fed(3, "n", 4)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}, "y"),
    ("TransposeMatMul", [X, random(5, 16)], {"transB": 1}, "y"),
    ("FusedGemm", [fed("n", 16), *JOINT], {"activation": "LeakyRelu", "activation_alpha": 0.3, "beta": 2.0}, "y"),
    (
        "FusedConv",
        [fed("n", 4, "t", 5), random(6, 4, 3, 3), random(6), fed("n", 6, "t", 5, seed=2)],
        {"pads": [1] * 4, "activation": "Clip", "activation_params": [-1.0, 2.0]},
        "y",
    ),
    ("DynamicQuantizeMatMul", [X, BYTES, abs(JOINT[1]), np.zeros(48, I8), JOINT[1]], {}, "y"),
    ("MatMulIntegerToFloat", [STEPS, BYTES, SCALE, SCALE, U8(70), I8(3), JOINT[1]], {}, "y"),
    *(
        (
            "MatMulNBits",
            [fed("n", "t", 40), ints(0, 256, 5, 3, 2 * bits, dtype=U8), random(5, 3), *zeros],
            {"K": 40, "N": 5, "bits": bits, "block_size": 16},
            "y",
        )
        for bits, zeros in ((4, [ints(0, 256, 5, 2, dtype=U8), None, random(5)]), (4, [random(5, 3)]), (8, []))
    ),
    ("Attention", [X, *JOINT, KEPT], {"num_heads": 2}, "y"),
    ("Attention", [X, *JOINT, fed_ints(1, "t", "n"), None, fed(1, 2, "t", "t")], {"num_heads": 2, "scale": 0.2}, "y"),
    ("Attention", [X, *JOINT], {"num_heads": 4, "qkv_hidden_sizes": [12, 12, 24]}, "y"),
    ("Attention", [X, *JOINT, None, fed(2, "n", 2, "p", 8)], {"num_heads": 2, "unidirectional": 1}, "y,present"),
    ("QAttention", [STEPS, BYTES, JOINT[1], SCALE, SCALE, KEPT, U8(70), I8(0)], {"num_heads": 2}, "y"),
    (
        "MultiHeadAttention",
        [X, fed("n", "t", 16, seed=2), fed("n", "t", 16, seed=3), JOINT[1], KEPT],
        {"num_heads": 2},
        "y",
    ),
    ("MultiHeadAttention", [X, *BY_HEAD], {"num_heads": 2}, "y"),
    ("MultiHeadAttention", [X, X, X, None, None, None, *BY_HEAD], {"num_heads": 2, "unidirectional": 1}, "y,k,v"),
    ("RotaryEmbedding", [X, fed_ints(0, 39, "n", "t", dtype=np.int64), *ANGLES], {"interleaved": 1}, "y"),
    (
        "RotaryEmbedding",
        [fed("n", 2, "t", 12), np.int64([7]), *ANGLES],
        {"rotary_embedding_dim": 8, "num_heads": 2},
        "y",
    ),
]
SIZES = [{"n": 2, "t": 5, "p": 3}, {"n": 1, "t": 1, "p": 9}, {"n": 3, "t": 19, "p": 1}]


@pytest.mark.parametrize(("op", "operands", "attributes", "outputs"), CASES, ids=[case[0] for case in CASES])
def test_it_gives_what_onnx_runtime_gives(op, operands, attributes, outputs, tmp_path):
    named = {f"x{n}": x for n, x in enumerate(operands) if x is not None}
    inputs = {name: x for name, x in named.items() if isinstance(x, tuple)}
    feeds = [{name: draw(sizes) for name, (_, draw) in inputs.items()} for sizes in SIZES]
    domain = "" if op in ("LayerNormalization", "SimplifiedLayerNormalization") else MICROSOFT
    reads = ",".join(f"x{n}" if x is not None else "" for n, x in enumerate(operands))
    constants = {name: x for name, x in named.items() if name not in inputs}
    fused = node(op, reads, outputs, domain=domain, **attributes)
    model = model_of([fused], feeds[0], 14, list(filter(None, fused.output)), **constants)
    for port in model.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, inputs[port.name][0], strict=True):
            if isinstance(size, str):
                dim.dim_param = size
    sw.export(path := saved(model, tmp_path), None, tmp_path / "m.stridewise", targets=host_target().name)
    ours = sw.load(tmp_path / "m.stridewise")
    for feed in feeds:
        results = ours(**feed)
        assert_close(list(results) if isinstance(results, tuple) else [results], on_onnxruntime(path, feed))
