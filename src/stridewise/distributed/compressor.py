"""DGC over the buckets of one DDP model: what `DGCState` and `DGCMomentum` have in common."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from stridewise.compat.ddp import (
    averages_over_active_ranks,
    bypasses_buckets,
    has_sparse_gradients,
    in_backward,
    reduced_parameters,
    unwrap_compiled,
)
from stridewise.distributed.operator import compress, gradient_scale
from stridewise.distributed.packet import Packet, state_dtype
from stridewise.distributed.settings import Compression, Rule, check_count, entries_sent
from stridewise.distributed.transport import Exchange, Route, Traffic, gathering_pays
from stridewise.distributed.watch import GradientWatch, any_true
from stridewise.errors import ArgumentError, ArgumentTypeError, UnsupportedError

VELOCITY, RESIDUAL = "momentum_buffer", "residual"
Buffers = dict[str, torch.Tensor]


def check_ddp(model: object) -> DistributedDataParallel:
    """The DDP module that `model` is, or that `torch.compile` wrapped."""
    ddp = unwrap_compiled(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise ArgumentTypeError(f"dgc: expects a DistributedDataParallel model, but got {type(ddp).__name__}")
    return ddp


def _bucket_strides(param: torch.Tensor) -> tuple[int, ...]:
    """DDP lays a gradient out as its parameter if that is dense, and contiguously if not."""
    dense = torch.empty_like(param, device="meta").stride() == param.stride()
    return param.stride() if dense else torch.empty(param.shape, device="meta").stride()


@dataclass
class _Pass:
    """What one backward pass has gathered so far."""

    exchange: Exchange
    rules: Mapping[torch.Tensor, Rule]
    max_norm: float | None
    loss_scale: torch.Tensor | None
    weight: torch.Tensor | None  # of this rank's gradient, where ranks that have joined do not count in the mean
    outputs: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    sent: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)  # not finite if the parameter's state is not
    backups: dict[torch.Tensor, Buffers] = field(default_factory=dict)
    results: list[tuple[torch.futures.Future, torch.Tensor]] = field(default_factory=list)


class Compressor:
    """Per-parameter velocities and residuals, the step count, and the work of the communication hook.

    Until a parameter is first compressed, its velocity is that of `torch.optim.SGD`.
    """

    _dense_momentum_in_hook: bool
    """Whether the hook also gives uncompressed parameters their momentum, or leaves that to an optimizer's step."""

    _attached = False

    def __getstate__(self) -> dict[str, Any]:
        """Copying or pickling a DDP model takes its hook's state along, though not the hook or the process group."""
        left_out = ("_attached", "_ddp", "_group", "_watch")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def _check_attached(self) -> None:
        if not self._attached:
            raise UnsupportedError(
                f"dgc: a copied or unpickled {type(self).__name__} belongs to no model. "
                "Construct a new one, and move the state with state_dict() and load_state_dict()."
            )

    def _attach(
        self, ddp: DistributedDataParallel, compression: Compression, dense_below: int, scaler: Any
    ) -> dict[str, object]:
        """Bind to a model, and return the settings that must be equal on all ranks."""
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise ArgumentTypeError(f"dgc: grad_scaler must be a torch.amp.GradScaler, but got {type(scaler).__name__}")
        if unsupported := "sparse gradients" if has_sparse_gradients(ddp) else bypasses_buckets(ddp):
            raise UnsupportedError(f"dgc: cannot compress a DistributedDataParallel model with {unsupported}")
        named = reduced_parameters(ddp)
        for param in named.values():
            state_dtype(param.dtype)
        self._may_be_unused = ddp.find_unused_parameters or ddp.static_graph
        if not self._may_be_unused and (frozen := [name for name, param in named.items() if not param.requires_grad]):
            raise ArgumentError(
                f"dgc: {frozen[0]} was frozen after DistributedDataParallel was made, which would wait for its "
                "gradient. Freeze it before, or give DistributedDataParallel find_unused_parameters=True"
            )
        self._attached = True
        self.steps = 0
        self.traffic = self.last_traffic = Traffic()
        self._ddp = weakref.ref(ddp)  # which holds us, through C++
        self._group: dist.ProcessGroup = ddp.process_group
        self._compression, self._dense_below = compression, check_count("dense_below", dense_below)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._named = named
        self._strides = {param: _bucket_strides(param) for param in named.values()}
        self._bucket_bytes = ddp.bucket_bytes_cap
        self._compressed: set[torch.Tensor] = set()
        self._watch = GradientWatch(list(named.values()))
        self._pass: _Pass | None = None
        return {
            "the class": type(self).__name__,
            **asdict(compression),
            "dense_below": dense_below,
            "the loss scale": self._scaler and self._scaler.get_scale(),
            "find_unused_parameters": self._may_be_unused,
            "bucket_cap_mb": self._bucket_bytes / 2**20,
            **{f"the dtype of {name}": str(param.dtype) for name, param in named.items()},
        }

    def _rules(self) -> Mapping[torch.Tensor, Rule]:
        """The current rule of each parameter in our care. DDP's other parameters are only averaged."""
        raise NotImplementedError

    def _buffers(self, param: torch.Tensor) -> Buffers:
        """The mutable state of `param`."""
        raise NotImplementedError

    @property
    def bytes_sent(self) -> int:
        """The bytes this rank has handed to collectives. `last_traffic` has those of the last step alone."""
        return self.traffic.sent

    @property
    def compression_ratio(self) -> float:
        """The size of the dense gradients over the bytes sent, in the last step. `traffic.ratio` covers all steps."""
        return self.last_traffic.ratio

    @property
    def sparsity(self) -> float:
        """The share of a compressed tensor that the next step holds back."""
        return self._compression.sparsity_at(self.steps) or 0.0

    def _is_large(self, param: torch.Tensor) -> bool:
        return param in self._strides and param.numel() >= max(self._dense_below, 1)

    def _compresses(self, param: torch.Tensor, step: int) -> bool:
        return step >= self._compression.rampup_begin_step and self._is_large(param)

    def _blank_buffers(self, param: torch.Tensor) -> Buffers:
        """All the state that `param` will ever have, so that a checkpoint of any step has a place to be loaded into."""
        if self._is_large(param):
            return {VELOCITY: self._zeros(param), RESIDUAL: self._zeros(param)}
        return {VELOCITY: self._zeros(param)} if param.requires_grad or param in self._strides else {}

    def _zeros(self, param: torch.Tensor) -> torch.Tensor:
        """A state tensor of the parameter's shape, laid out as its gradient is in a bucket."""
        strides = self._strides.get(param) or _bucket_strides(param)
        return torch.empty_strided(param.shape, strides, dtype=state_dtype(param.dtype), device=param.device).zero_()

    def _flat(self, param: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, which has the parameter's shape, in the bucket's order: a view if it is laid out that way."""
        outermost_first = sorted(range(param.dim()), key=self._strides[param].__getitem__, reverse=True)
        return tensor.permute(outermost_first).contiguous().view(-1)

    def _dense_update(self, param: torch.Tensor, grad: torch.Tensor, rule: Rule) -> torch.Tensor:
        """The direction that `torch.optim.SGD` takes, by the same operations, so that it rounds the same."""
        g = grad.to(state_dtype(grad.dtype))
        if rule.weight_decay:
            g = g.add(param.sign() if rule.regularization == "l1" else param, alpha=rule.weight_decay)
        if not rule.momentum:
            return g
        buffers = self._buffers(param)
        if VELOCITY not in buffers:
            buffers[VELOCITY] = self._zeros(param)
        u = buffers[VELOCITY].mul_(rule.momentum).add_(g)
        return g.add(u, alpha=rule.momentum) if rule.nesterov else u

    @torch.no_grad()
    def _reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Compress a bucket and start its collectives. The last bucket completes the futures of all."""
        self._check_attached()
        if bucket.index() == 0 or self._pass is None:
            self._pass = self._begin()
        current, buffer = self._pass, bucket.buffer()
        for param, grad in zip(bucket.parameters(), bucket.gradients(), strict=True):
            self._contribute(current, param, grad.view(-1))  # memory order, whatever shape the bucket claims
        current.exchange.end_bucket()
        future: torch.futures.Future = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])
        current.results.append((future, buffer))
        if bucket.is_last():
            self._pass = None
            self._finish(current)
        return future

    def _begin(self) -> _Pass:
        rules, world_size = self._rules(), self._group.size()
        if self._watch.set_aside:  # a further pass of the same step: its weight decay is already in
            rules = {p: replace(r, weight_decay=0.0) if p in self._watch.set_aside else r for p, r in rules.items()}
        step = max(self.steps - bool(self._watch.set_aside), 0)
        sparsity = self._compression.sparsity_at(step)
        routes = dict.fromkeys(self._strides, Route())
        for param in routes:
            if sparsity is not None and param in rules and self._compresses(param, step):
                k = entries_sent(param.numel(), sparsity)
                routes[param] = Route(k, gathering_pays(param.numel(), k, param.dtype, world_size))
        max_norm = None if sparsity is None else self._compression.local_norm(world_size)
        device = next(iter(routes)).device
        scaler = self._scaler or self._watch.scaler
        loss_scale = scaler.scale(torch.ones((), device=device)) if scaler else None
        exchange = Exchange(self._group, routes, self._bucket_bytes)
        return _Pass(exchange, rules, max_norm, loss_scale, self._weight(exchange, device))

    def _weight(self, exchange: Exchange, device: torch.device) -> torch.Tensor | None:
        """The factor that makes the mean of gradients over all ranks a mean over those that still have data.

        It goes on the gradient and not on the result, to which ranks that have joined still add decay and residuals.
        """
        ddp = self._ddp()
        if ddp is None or not averages_over_active_ranks(ddp):
            return None
        active = torch.full((), float(in_backward()), device=device)
        exchange.all_reduce(active).wait()
        return self._group.size() / active

    def _contribute(self, current: _Pass, param: torch.Tensor, grad: torch.Tensor) -> None:
        if param not in self._strides:
            raise UnsupportedError("dgc: the hook got a parameter of another model than the one its state was made for")
        current.outputs[param] = grad
        if current.weight is not None:
            grad.mul_(current.weight.to(grad.device))
        k, rule = current.exchange.routes[param].k, current.rules.get(param)
        loss_scale = None if current.loss_scale is None else current.loss_scale.to(grad.device)
        unscale = None if loss_scale is None else loss_scale.reciprocal()
        scale = gradient_scale(grad, None if rule is None else current.max_norm, unscale)
        if rule is None or k is None:
            if rule is not None and scale is not None and current.max_norm is not None:
                grad.mul_(scale if loss_scale is None else scale * loss_scale)
            current.exchange.add_dense(param, grad, out=grad)
            return
        buffers = self._buffers(param)
        if param not in self._compressed:
            self._compressed.add(param)
            if rule.nesterov:
                buffers[VELOCITY].mul_(rule.momentum)  # DGC's Nesterov velocity is SGD's times the momentum
        if loss_scale is not None or (self._may_be_unused and param not in self._watch.used):
            self._back_up(current, param)
        u, v = self._flat(param, buffers[VELOCITY]), self._flat(param, buffers[RESIDUAL])
        packet = Packet.blank(len(grad), k, v.dtype, v.device)
        compress(grad, u, v, self._flat(param, param.detach()) if rule.weight_decay else None, scale, rule, packet)
        current.sent[param] = packet.values
        current.exchange.add_packet(param, packet, out=grad)

    def _back_up(self, current: _Pass, param: torch.Tensor) -> None:
        current.backups[param] = {name: tensor.clone() for name, tensor in self._buffers(param).items()}

    def _roll_back(self, current: _Pass, param: torch.Tensor) -> None:
        if param in current.backups:
            buffers = self._buffers(param)
            buffers.clear()
            buffers.update(current.backups[param])

    def _finish(self, current: _Pass) -> None:
        unused = self._complete_exchange(current.exchange)
        updates = []
        for param, out in current.outputs.items():
            compressed = current.exchange.routes[param].k is not None
            if not (compressed or (self._dense_momentum_in_hook and param in current.rules)):
                continue
            updates.append(param)
            shaped = out.as_strided(param.shape, self._strides[param])
            if param in unused:  # DDP discards the result, so what was taken from the residual has to go back
                self._roll_back(current, param)
                out.zero_()
            elif compressed and current.loss_scale is not None:
                out.mul_(current.loss_scale.to(out.device))
            elif not compressed:
                self._apply_dense_momentum(current, param, shaped)
            if (earlier := self._watch.set_aside.get(param)) is not None:
                shaped.add_(earlier)
                if param in unused and param.grad is not None:
                    param.grad.copy_(earlier)

        # A non-finite entry is the largest, so it was sent: every rank sees it, and all skip the step together.
        if current.loss_scale is not None and any_true([~buffer.isfinite().all() for _, buffer in current.results]):
            for param, out in current.outputs.items():
                self._roll_back(current, param)
                out.fill_(torch.nan)
        elif not self._watch.set_aside:
            self.steps += 1
        if current.loss_scale is None:
            self._drop_non_finite(current)
        self.last_traffic = current.exchange.traffic
        self.traffic += self.last_traffic
        self._watch.restart(updates)
        for future, buffer in current.results:
            future.set_result(buffer)

    def _drop_non_finite(self, current: _Pass) -> None:
        """A loop may skip a step whose gradients are not finite. They must not come back in the steps after it."""
        if current.sent and any_true([~values.sum().isfinite() for values in current.sent.values()]):
            for param in current.sent:
                for tensor in self._buffers(param).values():
                    tensor.nan_to_num_(0.0, 0.0, 0.0)

    def _complete_exchange(self, exchange: Exchange) -> set[torch.Tensor]:
        """Finish the collectives, and return the parameters that no rank used."""
        if not self._may_be_unused:
            exchange.finish()
            return set()
        params: Sequence[torch.Tensor] = list(self._strides)
        users = torch.tensor([p in self._watch.used for p in params], dtype=torch.int32, device=params[0].device)
        exchange.all_reduce(users)
        exchange.finish()
        return {param for param, count in zip(params, users.tolist(), strict=True) if not count}

    def _apply_dense_momentum(self, current: _Pass, param: torch.Tensor, grad: torch.Tensor) -> None:
        rule = current.rules[param]
        if not rule.momentum and not rule.weight_decay:
            return
        if current.loss_scale is None:
            current.sent[param] = grad.copy_(self._dense_update(param, grad, rule))
        else:
            self._back_up(current, param)
            loss_scale = current.loss_scale.to(grad.device)
            grad.copy_(self._dense_update(param, grad / loss_scale, rule) * loss_scale)
