"""Transformers under the compile backend, and the spellings that only a GPU gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from stridewise import layout
from stridewise.codegen import compile_count
from stridewise.engines import aten as aten_engine
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Attention
from stridewise.ir.passes.pipeline import optimized
from stridewise.ir.types import DType
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable
from tests.engines.harness import make, needs_kernels

pytestmark = needs_kernels
aten = torch.ops.aten
STRICT = sw.Policy(fallback=False)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 32, padding_idx=0), nn.Embedding(400, 32)
        self.norm, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        y = F.scaled_dot_product_attention(q, k, v, (ids != 0)[:, None, None])
        return x + self.out(y.transpose(1, 2).flatten(2))


def padded(tokens):
    ids = torch.randint(1, 50, (2, tokens), generator=torch.Generator().manual_seed(tokens))
    ids[1, tokens // 2 :] = 0
    return ids


@torch.no_grad()
def test_a_new_length_needs_no_new_code_and_a_bad_token_raises():
    model = Encoder().eval()
    fast = sw.compile(model, STRICT, dynamic=True)
    torch.testing.assert_close(fast(padded(70)), model(padded(70)))
    before = compile_count()
    for tokens in (64, 97, 333):
        torch.testing.assert_close(fast(padded(tokens)), model(padded(tokens)))
    assert compile_count() == before
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(padded(70) + 49)
    torch.testing.assert_close(fast(padded(70)), model(padded(70)))


def test_a_training_step_stays_on_our_kernels():
    model, ids = Encoder(), padded(21)
    found = [
        torch.autograd.grad(run(ids).square().mean(), model.parameters()) for run in (sw.compile(model, STRICT), model)
    ]
    torch.testing.assert_close(*found)


@torch.no_grad()
@pytest.mark.parametrize("autocast", [False, True])
def test_torchs_own_layers_reach_the_fused_kernel(autocast):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    x, hidden = make(2, 9, 32), padded(9) == 0

    def both(x):
        y = layer(x, src_key_padding_mask=hidden)
        return layer.self_attn(y, y, y)[0]

    with torch.autocast("cpu", enabled=autocast):
        engines = [step.engine for step in sw.explain(both, x).steps]
        tolerance = 3e-2 if autocast else 1e-5
        torch.testing.assert_close(sw.compile(both, STRICT)(x), both(x), rtol=tolerance, atol=tolerance)
    assert engines.count("cpu.attention") >= 1
    assert "aten" not in engines


def lowered(op, args, dtypes, **kwargs):
    g, tensors = Lowering(), [x for x in args if isinstance(x, torch.Tensor)]

    def lifted(x):
        given = layout.Layout(x.shape, x.stride())
        return Lowered(g.input(given, DType.float32), given)

    for result in g.call(op, [lifted(x) if isinstance(x, torch.Tensor) else x for x in args], kwargs, dtypes):
        if result is not None:
            g.output(*result)
    return Executable(optimized(g), sw.Policy()).run(tensors, WeightSet(()))


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_gpus_spelling_means_the_same(kernel):
    qkv, mask = make(2, 9, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(), make(2, 2, 9, 9)
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    rest, options = ((0.0, True), {"is_causal": True}) if kernel == "flash" else ((mask, False), {"attn_mask": mask})
    (y,) = lowered(op, [*qkv, *rest], [DType.float32, None], scale=0.3)
    torch.testing.assert_close(y, F.scaled_dot_product_attention(*qkv, scale=0.3, **options), check_stride=True)


def test_a_gpus_rms_norm_means_the_same():
    x, weight, dy = make(3, 5, 20).requires_grad_(), make(20).requires_grad_(), make(3, 5, 20, seed=1)
    expected = F.rms_norm(x, (20,), weight, 1e-5)
    y, factor = lowered(aten._fused_rms_norm.default, [x, (20,), weight, 1e-5], [DType.float32] * 2)
    gradients = lowered(
        aten._fused_rms_norm_backward.default, [dy, x, (20,), factor, weight, (True, True)], [DType.float32] * 2
    )
    torch.testing.assert_close([y, *gradients], [expected, *torch.autograd.grad(expected, (x, weight), dy)])


def test_aten_runs_attention_on_its_fused_kernel():
    """So that a GPU does not write out the scores, whatever the batch dimensions and however many masks."""
    qkv, masks = make(3, 2, 4, 2, 9, 16).unbind(), [make(2, 9, 9), make(4, 1, 1, 9)]
    masks[0][1, 3] = -torch.inf
    op = Attention(0.3, modifier=Formula.trace(lambda score, a, b: score + a + b, 3), safe=False)
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION),
        torch.profiler.profile() as seen,
    ):
        (y,) = aten_engine.reference(op, *qkv, *masks)
    assert any("flash_attention" in event.name for event in seen.events())
    expected = (qkv[0] @ qkv[1].mT * 0.3 + masks[0] + masks[1]).softmax(-1) @ qkv[2]
    torch.testing.assert_close(y, expected, equal_nan=True)


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_takes_a_half_input_under_autocast(norm_first):
    torch.compiler.reset()
    layer = nn.TransformerEncoderLayer(24, 4, 16, batch_first=True, norm_first=norm_first).eval()
    x = make(2, 9, 24).bfloat16()
    with torch.autocast("cpu"):
        torch.testing.assert_close(sw.compile(layer, STRICT)(x), layer(x), rtol=0.03, atol=0.03)
