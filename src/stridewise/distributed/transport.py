"""One step's collectives. They start as buckets arrive, and are waited for once, after the last bucket."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from stridewise.distributed.operator import decode_add, decode_mean
from stridewise.distributed.packet import Packet, packet_bytes, state_dtype


@dataclass(frozen=True)
class Traffic:
    """Bytes that one rank handed to collectives."""

    gathered: int = 0
    reduced: int = 0
    dense: int = 0  # what plain DDP would have handed to all-reduce

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.gathered + other.gathered, self.reduced + other.reduced, self.dense + other.dense)

    @property
    def sent(self) -> int:
        """The size of this rank's messages."""
        return self.gathered + self.reduced

    @property
    def ratio(self) -> float:
        """How many times smaller than dense gradients the messages were."""
        return self.dense / self.sent if self.sent else 1.0

    def on_wire(self, world_size: int) -> int:
        """The bytes that leave a rank when the collectives are rings, without protocol headers."""
        return (world_size - 1) * self.gathered + 2 * (world_size - 1) * self.reduced // world_size


def gathering_pays(numel: int, k: int, dtype: torch.dtype, world_size: int) -> bool:
    """Whether all-gather of packets, (N − 1) · packet, sends no more than all-reduce, 2 · (N − 1) / N · tensor."""
    return world_size * packet_bytes(numel, k, state_dtype(dtype)) <= 2 * numel * dtype.itemsize


@dataclass(frozen=True)
class Route:
    """How a parameter travels in one step: `k` entries of it (None: the plain gradient), gathered or all-reduced."""

    k: int | None = None
    gathered: bool = False


class _Reduction:
    """An all-reduce over a fixed run of parameters.

    The order in which a ring adds an element depends on the element's place in the buffer. DDP rearranges its buckets
    after a process's first step, so reducing them as they come would round a resumed run differently.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.numel = self.missing = 0
        self.buffer: torch.Tensor | None = None

    def reserve(self, numel: int) -> slice:
        self.numel += numel
        self.missing += 1
        return slice(self.numel - numel, self.numel)

    def view(self, place: slice) -> torch.Tensor:
        if self.buffer is None:
            self.buffer = torch.empty(self.numel, dtype=self.dtype, device=self.device)
        return self.buffer[place]


class Exchange:
    """Averages one step's gradients and packets over the ranks. Every `out` is flat, and valid after `finish`."""

    def __init__(self, group: dist.ProcessGroup, routes: dict[torch.Tensor, Route], bucket_bytes: int) -> None:
        self.routes = routes
        self.traffic = Traffic(dense=sum(param.nbytes for param in routes))
        self._group, self._world_size = group, group.size()
        self._works: list[dist.Work] = []
        self._reduced: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._gathered: list[tuple[Packet, torch.Tensor, torch.Tensor]] = []
        self._outbox: list[tuple[Packet, torch.Tensor]] = []
        self._places = dict(self._plan_reductions(bucket_bytes))

    def _plan_reductions(self, bucket_bytes: int) -> Iterator[tuple[torch.Tensor, tuple[_Reduction, slice]]]:
        filling: dict[tuple[torch.dtype, torch.device], _Reduction] = {}
        for param, route in reversed(self.routes.items()):  # roughly the order of the backward pass
            if route.gathered:
                continue
            kind = param.dtype, param.device
            if kind not in filling or filling[kind].numel * param.itemsize >= bucket_bytes:
                filling[kind] = _Reduction(*kind)
            yield param, (filling[kind], filling[kind].reserve(param.numel()))

    def add_dense(self, param: torch.Tensor, grad: torch.Tensor, out: torch.Tensor) -> None:
        """Contribute a whole tensor."""
        reduction, place = self._places[param]
        share = reduction.view(place)
        torch.mul(grad, 1 / self._world_size, out=share)  # before the sum, as DDP does: half types would overflow
        self._reduced.append((share, out))
        reduction.missing -= 1
        if not reduction.missing:
            self.all_reduce(reduction.view(slice(None)))

    def add_packet(self, param: torch.Tensor, packet: Packet, out: torch.Tensor) -> None:
        """Contribute selected entries."""
        if self.routes[param].gathered:
            self._outbox.append((packet, out))
        else:
            scattered = out.to(packet.dtype).zero_()
            decode_add(packet, scattered)
            self.add_dense(param, scattered, out)

    def all_reduce(self, tensor: torch.Tensor) -> dist.Work:
        """Start summing `tensor` over the ranks, in place."""
        self._works.append(dist.all_reduce(tensor, group=self._group, async_op=True))
        self.traffic += Traffic(reduced=tensor.nbytes)
        return self._works[-1]

    def end_bucket(self) -> None:
        """Start one all-gather of the packets added since the last call."""
        if not self._outbox:
            return
        message = torch.cat([packet.data for packet, _ in self._outbox])
        inbox = message.new_empty(self._world_size, len(message))
        self._works.append(dist.all_gather(list(inbox), message, group=self._group, async_op=True))
        self.traffic += Traffic(gathered=len(message))
        sizes = [len(packet.data) for packet, _ in self._outbox]
        for (own, out), rows in zip(self._outbox, inbox.split(sizes, dim=1), strict=True):
            self._gathered.append((own, rows, out))
        self._outbox = []

    def finish(self) -> None:
        """Wait for the collectives and write every `out`. Under NCCL the stream waits, not the host."""
        for work in self._works:
            work.wait()
        for share, out in self._reduced:
            out.copy_(share)
        for own, rows, out in self._gathered:
            decode_mean(own, rows, out)
