import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.distributed import Packet, dgc, dgc_decode
from stridewise.distributed.operator import decode_mean
from stridewise.engines.cpu.dgc import GROUP, ITEM
from tests.distributed.reference import Reference

BLOCK = 1 << 16
SIZES = [1, 2, GROUP - 1, GROUP, GROUP + 1, 1009, ITEM, ITEM + 1, BLOCK, BLOCK + 1, 3 * BLOCK + 77]
RULES = [
    dict(momentum=0.9),
    dict(momentum=0.0, weight_decay=0.1),
    dict(momentum=0.8, nesterov=True, weight_decay=0.01, regularization="l1"),
    dict(momentum=0.9, clip_norm=20.0, world_size=3, weight_decay=0.1),
]


@pytest.fixture(params=["kernels", "torch"])
def implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setenv("STRIDEWISE_TARGET", "none")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def zeros(like):
    return [torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32)) for _ in range(2)]


def assert_follows_reference(gradients, weight, tolerance, **options):
    reference, (u, v) = Reference(**options), zeros(weight)
    for step, grad in enumerate(gradients):
        packet, expected = dgc(grad, u, v, weight, step=step, **options), reference.send(grad, weight, step)
        np.testing.assert_array_equal(packet.indices, reference.chosen)
        for got, wanted in ((dgc_decode(packet, torch.zeros_like(u)), expected), (u, reference.u), (v, reference.v)):
            assert np.linalg.norm(got.flatten().numpy() - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_many_steps_through_the_ramp(implementation, rule, dtype, tolerance):
    gradients = [torch.randn(31, 33, dtype=dtype) * (step % 7 != 6) for step in range(40)]
    ramp = dict(sparsity=(0.75, 0.9375, 0.99), rampup_begin_step=3, rampup_step=10)
    assert_follows_reference(gradients, torch.randn(31, 33, dtype=dtype), tolerance, **rule, **ramp)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(implementation, dtype):
    gradients = torch.randn(6, 1009).to(dtype)
    assert_follows_reference(gradients, torch.randn(1009).to(dtype), 1e-5, sparsity=(0.98,), **RULES[3])


@pytest.mark.parametrize("numel", SIZES)
def test_ties_and_zeros_at_every_size(implementation, numel):
    """Small integers and a momentum of a half are exact, so that ties are real ties in both precisions."""
    sparse = torch.randint(-2, 3, (numel,)) * (torch.rand(numel) < 0.0005)
    gradients = [torch.zeros(numel), sparse.float(), torch.ones(numel), *torch.randint(-3, 4, (3, numel)).float()]
    for sparsity in (0.999, 0.9):
        assert_follows_reference(gradients, torch.zeros(numel), 0, momentum=0.5, sparsity=(sparsity,))


@pytest.mark.parametrize("pattern", ["ascending", "descending", "one block", "ends", "subnormal"])
def test_entries_bunched_together(implementation, pattern):
    ramp = torch.arange(4 * BLOCK + 5.0)
    grad = {
        "ascending": ramp,
        "descending": -ramp.flip(0),
        "one block": ramp * (ramp // BLOCK == 2),
        "ends": (ramp - ramp.mean()).abs(),
        "subnormal": ramp.int().view(torch.float32),
    }[pattern]
    assert_follows_reference([grad], grad, 0, momentum=0.0)


def test_nothing_is_lost(implementation):
    gradients = torch.randint(-1000, 1000, (50, 5003)).float()
    (u, v), sent = zeros(gradients[0]), torch.zeros(5003)
    for grad in gradients:
        dgc_decode(dgc(grad, u, v, momentum=0.0, sparsity=[0.99]), sent)
    assert torch.equal(sent + v, gradients.sum(0))


def test_non_finite_entries_are_sent_first(implementation):
    grad = torch.randn(3000)
    grad[[7, 1500, 2999]] = torch.tensor([-torch.inf, torch.nan, torch.inf])
    u, v = zeros(grad)
    assert dgc(grad, u, v).indices.tolist() == [7, 1500, 2999]
    assert u.isfinite().all() and v.isfinite().all()


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
def test_every_schedule_rounds_as_torch_does(monkeypatch, target):
    gradients, weight = torch.randn(4, 2 * ITEM + 37), torch.randn(2 * ITEM + 37)
    results = []
    for name in (target, "none"):
        monkeypatch.setenv("STRIDEWISE_TARGET", name)
        u, v = zeros(weight)
        results.append([u, v, *(dgc(grad, u, v, weight, **RULES[2]).data for grad in gradients)])
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(*results, strict=True))


def test_indices_are_row_major_whatever_the_strides(implementation):
    grad = torch.randn(4, 5, 6, 7).contiguous(memory_format=torch.channels_last)
    storage = torch.zeros(4, 5, 6, 14)
    u, v = storage[..., ::2], torch.zeros_like(grad)
    packet, (dense_u, dense_v) = dgc(grad, u, v, sparsity=[0.9]), zeros(grad.contiguous())
    assert torch.equal(packet.data, dgc(grad.contiguous(), dense_u, dense_v, sparsity=[0.9]).data)
    assert torch.equal(u, dense_u) and torch.equal(v, dense_v) and not storage[..., 1::2].any()
    assert torch.equal(dgc_decode(packet, v), grad)


def test_writes_are_visible_to_autograd(implementation):
    u, v = zeros(torch.ones(100))
    product = (torch.ones(100, requires_grad=True) * v).sum()
    dgc(torch.ones(100), u, v)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_other_devices_need_no_value_on_the_host():
    grad = torch.empty(3 * BLOCK, device="meta")  # reading a value, or a size that depends on one, would raise
    packet = dgc(grad, *zeros(grad), grad, **RULES[3])
    assert dgc_decode([packet, packet], torch.empty_like(grad)).is_meta and packet.k == 197


def test_empty_and_scalar_tensors(implementation):
    for grad in (torch.empty(0, 3), torch.tensor(2.0)):
        assert torch.equal(dgc_decode(dgc(grad, *zeros(grad), clip_norm=5.0), torch.zeros_like(grad)), grad)


def test_an_entry_takes_about_six_bytes():
    grad = torch.randn(1_000_000)
    packet = dgc(grad, *zeros(grad))
    assert packet.k == 1000 and len(packet.data) == 6060
    assert torch.equal(packet.values, grad[grad.abs().topk(1000).indices.sort().values])


@pytest.mark.parametrize("numel", [5, BLOCK, 2 * BLOCK + 19])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_mean_of_packets_is_added_in_rank_order(implementation, numel, dtype):
    packets = [dgc(grad, *zeros(grad), sparsity=[0.5]) for grad in torch.randn(3, numel).to(dtype)]
    expected, guarded = torch.zeros(numel, dtype=packets[0].dtype), torch.full((numel + 32,), torch.nan, dtype=dtype)
    for packet in packets:
        expected[packet.indices] += packet.values
    rows = torch.stack([packet.data.repeat(2) for packet in packets])[:, : len(packets[0].data)]
    decode_mean(packets[0], rows, guarded[16:-16])
    assert torch.equal(guarded[16:-16], (expected / 3).to(dtype)) and guarded.isnan().sum() == 32


def test_a_packet_is_rebuilt_from_unaligned_bytes(implementation):
    grad = torch.randn(BLOCK + 9)
    packet = dgc(grad, *zeros(grad))
    received = Packet(torch.cat([packet.data[:1], packet.data])[1:], packet.numel, packet.k)
    assert torch.equal(dgc_decode(received, torch.zeros_like(grad))[packet.indices], grad[packet.indices])


@pytest.mark.parametrize(("section", "value"), [(1, -1), (1, 2**30), (2, 5000)])
def test_a_damaged_packet_is_refused(implementation, section, value):
    grad = torch.arange(BLOCK + 9.0)
    packet, out = dgc(grad, *zeros(grad)), torch.zeros_like(grad)
    packet.sections()[section][-1] = value
    with pytest.raises(sw.errors.FormatError, match="damaged"):
        dgc_decode(packet, out)
    assert not out.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(momentum=1.0), ValueError, "momentum"),
        (dict(momentum=float("nan")), ValueError, "momentum"),
        (dict(momentum=0.0, nesterov=True), ValueError, "nesterov"),
        (dict(weight_decay=0.1), ValueError, "needs param"),
        (dict(regularization="l3"), ValueError, "regularization"),
        (dict(sparsity=[]), ValueError, "sparsity"),
        (dict(sparsity=[99.9]), ValueError, "sparsity"),
        (dict(sparsity="high"), TypeError, "sparsity"),
        (dict(rampup_step=0), ValueError, "rampup_step"),
        (dict(step=1.5), TypeError, "step"),
        (dict(clip_norm=0.0), ValueError, "clip_norm"),
        (dict(grad=[1.0]), TypeError, "tensor"),
        (dict(grad=torch.ones(8, dtype=torch.int32)), RuntimeError, "int32"),
        (dict(grad=torch.ones(8).to_sparse()), RuntimeError, "strided"),
        (dict(u=torch.zeros(7)), RuntimeError, "shape"),
        (dict(v=torch.zeros(8).double()), RuntimeError, "float64"),
        (dict(v=torch.zeros(1).expand(8)), ValueError, "expanded"),
        (dict(zip("uv", torch.zeros(12).unfold(0, 8, 4), strict=True)), ValueError, "share no memory"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message) as caught:
        dgc(**dict(grad=torch.ones(8), u=torch.zeros(8), v=torch.zeros(8)) | change)
    assert isinstance(caught.value, sw.Error)


def test_bad_arguments_to_decode():
    packet = dgc(torch.ones(8), *zeros(torch.ones(8)))
    for packets, out in ((packet, torch.zeros(7)), (packet, torch.zeros(8).double()), (packet.data, torch.zeros(8))):
        with pytest.raises(sw.Error, match="dgc_decode"):
            dgc_decode(packets, out)
    with pytest.raises(sw.Error, match="uint8"):
        Packet(packet.data[:-1], 8, 1)
