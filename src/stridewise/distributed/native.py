"""The DGC operator on generated CPU kernels: the same functions as `portable`, on the same checked tensors."""

from dataclasses import replace

import torch

from stridewise.codegen import BF16, F16, F32, F64
from stridewise.distributed.packet import BLOCK, Packet
from stridewise.distributed.settings import Rule
from stridewise.engines.cpu import dgc as kernels
from stridewise.engines.procedure import Launch
from stridewise.runtime.launches import address_of, run_launches

_ELEMENTS = {torch.float16: F16, torch.bfloat16: BF16, torch.float32: F32, torch.float64: F64}


def _sections(packet: Packet) -> kernels.Sections:
    return kernels.Sections(packet.numel, packet.k, *map(address_of, packet.sections()))


def _count(numel: int, per: int) -> int:
    return -(-numel // per)


def norm(grad: torch.Tensor) -> torch.Tensor:
    """The L2 norm, in float64."""
    sums = grad.new_empty(_count(len(grad), kernels.ITEM), dtype=torch.float64)
    arguments = kernels.Squares(len(grad), address_of(grad), address_of(sums))
    run_launches([Launch(kernels.SumOfSquares(_ELEMENTS[grad.dtype]), arguments, len(sums))])
    return sums.sum().sqrt()


def compress(
    grad: torch.Tensor,
    u: torch.Tensor,
    v: torch.Tensor,
    weight: torch.Tensor | None,
    scale: torch.Tensor | None,
    rule: Rule,
    packet: Packet,
) -> None:
    """Add scale · grad and the regulariser to u and v, and move the largest entries of v into `packet`."""
    numel = packet.numel
    peaks = v.new_empty(_count(numel, kernels.GROUP))  # keys are integers of the size of v's floats
    keys = v.new_empty(kernels.candidate_capacity(numel, packet.k))
    positions = torch.empty_like(keys, dtype=torch.int64)
    accumulate = Launch(
        kernels.Accumulate(_ELEMENTS[grad.dtype], rule.nesterov, None if weight is None else rule.regularization),
        kernels.Accumulation(
            *(numel, address_of(grad), address_of(u), address_of(v), None if weight is None else address_of(weight)),
            *(
                address_of(peaks),
                1.0 if scale is None else float(scale),
                float(rule.momentum),
                float(rule.weight_decay),
            ),
        ),
        _count(numel, kernels.ITEM),
    )
    arguments = kernels.Selection(_sections(packet), *map(address_of, (u, v, peaks, keys, positions)))
    run_launches([accumulate, Launch(kernels.Select(_ELEMENTS[v.dtype]), arguments, 1)])
    torch.autograd.graph.increment_version([u, v])


def decode_add(packet: Packet, out: torch.Tensor) -> None:
    """out[packet.indices] += packet.values."""
    _decode(packet, packet.data[None], out, mean=False)


def decode_mean(like: Packet, rows: torch.Tensor, out: torch.Tensor) -> None:
    """out = the mean of the packets whose bytes are `rows`, added in order. They have the numel and k of `like`."""
    _decode(replace(like, data=rows[0]), rows, out, mean=True)


def _decode(first: Packet, rows: torch.Tensor, out: torch.Tensor, mean: bool) -> None:
    assert first.data.data_ptr() == rows.data_ptr(), "the rows of packets are aligned for their values"
    state, damaged = _ELEMENTS[out.dtype], out.new_empty((), dtype=torch.int64)
    arguments = kernels.Decoding(_sections(first), len(rows), rows.stride(0), address_of(out), address_of(damaged))
    decode = Launch(kernels.Decode(state, mean), arguments, _count(first.numel, BLOCK))
    run_launches([Launch(kernels.Inspect(state), arguments, 1), decode])
    if damaged:
        raise first.damage()
    torch.autograd.graph.increment_version(out)
