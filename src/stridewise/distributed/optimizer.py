"""Momentum SGD with Deep Gradient Compression, as one optimizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import torch

from stridewise.compat.ddp import overlooked_parameters
from stridewise.distributed.agreement import agree
from stridewise.distributed.checkpoint import Checkpointed
from stridewise.distributed.compressor import Buffers, check_ddp
from stridewise.distributed.hook import dgc_hook
from stridewise.distributed.settings import Compression, Rule, check_real
from stridewise.errors import ArgumentError, ArgumentTypeError, Error, FormatError


def _rule(group: Mapping[str, Any]) -> Rule:
    return Rule(*(group.get(field.name) for field in fields(Rule)))  # type: ignore[arg-type]


def _checked(group: Mapping[str, Any]) -> dict[str, object]:
    """A parameter group's settings as plain values."""
    lr = group.get("lr")
    lr = lr.item() if isinstance(lr, torch.Tensor) and lr.numel() == 1 else lr
    return {"lr": check_real("lr", lr), **asdict(_rule(group))}


class DGCMomentum(torch.optim.Optimizer, Checkpointed):
    """In place of `torch.optim.SGD` for a DDP model: each rank sends only the largest entries of its updates.

    It registers its own communication hook. Every rank must construct it, with the same arguments.

    Args:
        ddp_model: a `DistributedDataParallel` module, compiled or not, that has no communication hook yet.
        lr, momentum, nesterov, weight_decay: as for SGD. A parameter group may have its own.
        sparsity: the share of entries held back, in stages that divide the `rampup_step` steps; the last one stays.
        rampup_begin_step: how many steps of ordinary dense training come first.
        clip_norm: from then on, each rank clips each tensor's gradient to the L2 norm `clip_norm / √world_size`.
        dense_below: tensors with fewer elements are all-reduced whole.
        regularization: "l2" adds `weight_decay · w` to a gradient, "l1" `weight_decay · sign(w)`. Per group too.
        params: parameters or parameter groups; by default all of the model's. Others only get their gradients averaged.
        grad_scaler: the `GradScaler`, if the loss is scaled by other means than its `scale`.
    """

    _dense_momentum_in_hook = False

    def __init__(
        self,
        ddp_model: torch.nn.Module,
        lr: float = 0.1,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        sparsity: Sequence[float] = (0.999,),
        rampup_begin_step: int = 0,
        rampup_step: int = 1,
        clip_norm: float | None = None,
        dense_below: int = 16384,
        regularization: str = "l2",
        params: Iterable[Any] | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        ddp = check_ddp(ddp_model)
        defaults = dict(
            lr=lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, regularization=regularization
        )

        def set_up() -> dict[str, object]:
            _checked(defaults)
            compression = Compression(sparsity, rampup_begin_step, rampup_step, clip_norm)
            settings = self._attach(ddp, compression, dense_below, grad_scaler)
            self._model_params = {param: name for name, param in ddp.module.named_parameters()}
            self._overlooked = overlooked_parameters(ddp) if self._group.size() > 1 else {}
            try:
                torch.optim.Optimizer.__init__(self, ddp.parameters() if params is None else params, defaults)
            except Error:
                raise
            except (TypeError, ValueError) as error:
                raise (ArgumentTypeError if isinstance(error, TypeError) else ArgumentError)(f"dgc: {error}") from error
            for index, group in enumerate(self.param_groups):
                settings |= {f"{name} of parameter group {index}": value for name, value in _checked(group).items()}
                settings |= {f"the group of {self._model_params[param]}": index for param in group["params"]}
            return settings

        agree(ddp.process_group, ddp.device, set_up)
        try:
            ddp.register_comm_hook(self, dgc_hook)
        except RuntimeError as error:
            raise ArgumentError(
                f"dgc: the model already has a communication hook, and DDP takes one: {error}"
            ) from None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters. Every rank must add the same."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _checked(group)
        for param in group["params"]:
            if param not in self._model_params:
                raise ArgumentError(
                    f"dgc: a parameter {list(param.shape)} is not in the DDP model, so its replicas would drift apart"
                )
        group["dgc"] = None  # the place of a checkpoint's header: torch's `get_state_dict` keeps only groups and state
        self.param_groups.append(group)
        self.state.update({param: self._blank_buffers(param) for param in group["params"]})

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _rules(self) -> Mapping[torch.Tensor, Rule]:
        rules: dict[torch.Tensor, Rule] = {}
        for group in self.param_groups:
            rules |= dict.fromkeys(group["params"], _rule(group))
        return rules

    def _buffers(self, param: torch.Tensor) -> Buffers:
        return self.state[param]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the update that the backward pass exchanged."""
        self._check_attached()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._overlooked:
            self._check_averaged()
        with torch.no_grad():
            for group in self.param_groups:
                rule, lr = _rule(group), float(group["lr"])
                for param in group["params"]:
                    if param.grad is not None:
                        compressed = param in self._compressed
                        param.add_(param.grad if compressed else self._dense_update(param, param.grad, rule), alpha=-lr)
        self._watch.restart()
        return loss

    def _check_averaged(self) -> None:
        for param in self._params():
            if param.grad is not None and param in self._overlooked:
                raise ArgumentError(
                    f"dgc: {self._overlooked[param]} was frozen when DistributedDataParallel was made, so its gradient "
                    "is not averaged and its replicas would drift apart. Freeze it after that, with "
                    "find_unused_parameters=True"
                )

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Like any optimizer's, it refers to the live tensors."""
        header, state = self._write(self._params())
        saved = super().state_dict()
        return saved | {"state": state, "param_groups": [group | {"dgc": header} for group in saved["param_groups"]]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from this rank's `state_dict()`, or from a `full_state_dict()` of any world size."""
        loaded = self._read(state_dict, self._params())
        groups = [group | {"dgc": None} for group in state_dict.get("param_groups", ())]
        found, expected = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
        if found != expected:
            raise FormatError(f"dgc: the checkpoint's parameter groups have sizes {found}, but ours have {expected}")
        for group in groups:
            _checked(group)
        # The base class would round a half-precision parameter's float32 state, and keep the checkpoint's strides.
        super().load_state_dict({**state_dict, "state": {}, "param_groups": groups})
        self._restore(loaded)
