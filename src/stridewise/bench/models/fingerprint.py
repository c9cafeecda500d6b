"""A digest of what a model computes, which changes with its code as well as with its weights."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils.weak import WeakTensorKeyDictionary


class _Trace(TorchFunctionMode):
    """Digests each torch call. A tensor counts by the call that made it, or by its bytes if no call did."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._numbers = WeakTensorKeyDictionary()
        self._counter = itertools.count()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.add((resolve_name(func) or getattr(func, "__qualname__", func), args, kwargs))
        result = func(*args, **kwargs or {})
        for item in result if isinstance(result, tuple | list) else [result]:
            if isinstance(item, Tensor):
                self._numbers[item] = next(self._counter)
        return result

    def add(self, value: Any) -> None:
        self.digest.update(repr(self._spelled(value)).encode())

    def _spelled(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._spelled(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return [self._spelled(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value not in self._numbers:
            self._numbers[value] = next(self._counter)
            self.digest.update(value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().data)
        return "tensor", self._numbers[value], value.dtype, value.shape


def fingerprint(model: nn.Module, inputs: Sequence[Any], calibration: Sequence[Any]) -> str:
    """Runs the model once. Results are left out, since they round differently from one thread count to another."""
    trace = _Trace()
    trace.add((inputs, calibration, model.state_dict(keep_vars=True)))
    with torch.no_grad(), trace:
        result = model(*inputs)
    trace.add(result)
    return trace.digest.hexdigest()
