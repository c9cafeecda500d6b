"""DGC as a DDP communication hook, for use with any optimizer.

DDP compares the hook's annotations with the real types, so this module must not postpone their evaluation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from stridewise.distributed.agreement import agree
from stridewise.distributed.checkpoint import Checkpointed
from stridewise.distributed.compressor import Buffers, Compressor, check_ddp
from stridewise.distributed.settings import Compression, Rule
from stridewise.errors import ArgumentTypeError


class DGCState(Checkpointed):
    """The state of `dgc_hook`. Every rank must construct it, with the same arguments.

        state = DGCState(ddp_model, sparsity=[0.999])
        ddp_model.register_comm_hook(state, dgc_hook)

    After the backward pass `.grad` holds the mean of what the ranks sent. Momentum and weight decay given here are
    already in it, for uncompressed parameters too, so leave them out of the optimizer. The arguments are those of
    `DGCMomentum`.
    """

    _dense_momentum_in_hook = True

    def __init__(
        self,
        ddp_model: torch.nn.Module,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        sparsity: Sequence[float] = (0.999,),
        rampup_begin_step: int = 0,
        rampup_step: int = 1,
        clip_norm: float | None = None,
        dense_below: int = 16384,
        regularization: str = "l2",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        ddp = check_ddp(ddp_model)

        def set_up() -> dict[str, object]:
            self._rule = Rule(momentum, nesterov, weight_decay, regularization)
            compression = Compression(sparsity, rampup_begin_step, rampup_step, clip_norm)
            return self._attach(ddp, compression, dense_below, grad_scaler) | asdict(self._rule)

        agree(ddp.process_group, ddp.device, set_up)
        self.state: dict[torch.Tensor, Buffers] = {param: self._blank_buffers(param) for param in self._named.values()}

    def _rules(self) -> Mapping[torch.Tensor, Rule]:
        return dict.fromkeys(self.state, self._rule)

    def _buffers(self, param: torch.Tensor) -> Buffers:
        return self.state[param]

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Like an optimizer's, it refers to the live tensors."""
        header, state = self._write(list(self.state))
        return {"state": state, "dgc": header}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from this rank's `state_dict()`, or from a `full_state_dict()` of any world size."""
        self._restore(self._read(state_dict, list(self.state)))


def dgc_hook(state: Compressor, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The communication hook: `ddp_model.register_comm_hook(DGCState(ddp_model), dgc_hook)`."""
    if not isinstance(state, Compressor):
        raise ArgumentTypeError(f"dgc_hook: its state must be a DGCState, but got {type(state).__name__}")
    return state._reduce(bucket)
