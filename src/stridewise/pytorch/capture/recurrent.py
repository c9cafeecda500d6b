"""Records an LSTM, a GRU or an RNN as one operator, for a compiled model and for a saved one.

Left alone, Dynamo gives up on the whole function that names such a module. Its `allow_rnn` would unroll the time
steps, and capture anew for each length, as torch.export does. Where our operator cannot serve, a compiled model's graph
breaks at the call.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stridewise.compat.hooks import trace_as
from stridewise.compat.shadow import is_plain_fake, tree_leaves

Tensor = torch.Tensor
_SETTINGS = "bool has_biases, int layers, float dropout, bool train, bool bidirectional, bool batch_first"
_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(f"lstm(str kind, Tensor x, Tensor[] hx, Tensor[] weights, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
_library.define(f"rnn(str kind, Tensor x, Tensor hx, Tensor[] weights, {_SETTINGS}) -> (Tensor, Tensor)")


def _run(kind: str, *args: Any) -> tuple[Tensor, ...]:
    return getattr(torch, kind)(*args)


def _fake(kind: str, x: Tensor, hx: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    states, (bidirectional, batch_first) = tree_leaves(hx), settings[-2:]
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    y = x.new_empty((steps, batch, states[0].shape[-1] * (1 + bidirectional)))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(state.shape) for state in states)


def _objection(x: Tensor, *rest: Any) -> str | None:
    return _unsuited(x, *rest) if is_plain_fake(x) else "the input is a subclass of Tensor, or under a transform"


def _unsuited(x: Tensor, *rest: Any) -> str | None:
    if not isinstance(rest[1], list | tuple) or isinstance(rest[2], list | tuple):
        return "the sequences are packed"
    if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves((x, rest))):
        return "the recurrence needs gradients"
    dropout, train = rest[4:6]
    if train and dropout:
        return "the recurrence draws random numbers"
    return "eager picks the result's dtype under autocast" if torch.is_autocast_enabled(x.device.type) else None


for _name in ("lstm", "rnn"):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stridewise::{_name}", _fake, lib=_library)
_OPERATORS = {
    "lstm": torch.ops.stridewise.lstm.default,
    **dict.fromkeys(("gru", "rnn_tanh", "rnn_relu"), torch.ops.stridewise.rnn.default),
}
_KINDS = {call: kind for kind in _OPERATORS for call in (getattr(torch, kind), getattr(torch.ops.aten, kind).input)}


def keep_recurrences_whole() -> None:
    """In Dynamo."""
    for kind, op in _OPERATORS.items():
        trace_as([getattr(torch, kind)], op, _objection)


class _Whole(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kind = _KINDS.get(function)
        if kind is None or kwargs or _unsuited(*args):
            return function(*args, **(kwargs or {}))
        return _OPERATORS[kind](kind, *args)


@contextlib.contextmanager
def whole_recurrences() -> Iterator[None]:
    """In what is traced without Dynamo. torch.export warns of a list that each recurrent module keeps for itself."""
    with _Whole(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The tensor attributes? (\S*_flat_weights\[\d+\],? )+w")
        yield
