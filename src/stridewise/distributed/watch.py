"""What DDP does not tell a hook: which parameters were used, the loss's scaler, and whether `.grad` is clear."""

import warnings
import weakref
from collections.abc import Sequence
from functools import partial

import torch

from stridewise.compat.ddp import running_scaler, watch_scalers
from stridewise.errors import StridewiseWarning


class GradientWatch:
    """Observes each gradient just before autograd adds it to `.grad`.

    After an exchange, `.grad` holds an update that has been through momentum and selection. If the user accumulates on
    top of it, it must not go through them again: it is moved to `set_aside`, to be added to the next result.
    """

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        watch_scalers()
        self.scaler: torch.amp.GradScaler | None = None  # of the last gradient
        self.used: set[torch.Tensor] = set()
        self.set_aside: dict[torch.Tensor, torch.Tensor] = {}
        self._delivered: Sequence[torch.Tensor] = ()
        # A parameter refers to its accumulator only weakly. The hooks are weak too: a cycle through C++ is never freed.
        self._accumulators = list(map(_accumulator, params))
        self._params = params
        for index, accumulator in enumerate(self._accumulators):
            accumulator.register_prehook(partial(_before_accumulation, weakref.ref(self), index))

    def restart(self, delivered: Sequence[torch.Tensor] = ()) -> None:
        """Begin a new step, in which the `.grad` of each of `delivered` starts out as an update."""
        self.used, self.set_aside, self._delivered = set(), {}, delivered

    @torch.no_grad()
    def observe(self, index: int) -> None:
        """Note that a gradient for the parameter `index` is arriving."""
        self.used.add(self._params[index])
        self.scaler = running_scaler()
        if not self._delivered:
            return
        kept = {param: param.grad for param in self._delivered if param.grad is not None}
        self._delivered = ()
        if kept and any_true([grad.any() for grad in kept.values()]):
            warnings.warn(
                "dgc: gradients are being accumulated outside DDP's no_sync(), so every backward pass sends packets "
                "and advances the momentum. Run all but the last pass of a step under no_sync().",
                StridewiseWarning,
                stacklevel=1,
            )
            for param, grad in kept.items():
                self.set_aside[param] = grad.clone()
                grad.zero_()


def any_true(flags: Sequence[torch.Tensor]) -> bool:
    """Whether any of the scalar tensors is true, for one synchronisation with the host."""
    return bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())


def _accumulator(param: torch.Tensor) -> torch.autograd.graph.Node:
    """A frozen parameter's too: DDP keeps it alive, and it is used again once the parameter is thawed."""
    trains = param.requires_grad
    node = torch.autograd.graph.get_gradient_edge(param.requires_grad_()).node
    param.requires_grad_(trains)
    return node


def _before_accumulation(
    reference: "weakref.ref[GradientWatch]", index: int, grads: tuple[torch.Tensor | None, ...]
) -> None:
    watch = reference()
    if watch is not None and grads[0] is not None:
        watch.observe(index)
