"""`compile`, `warmup` and `refresh`."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch

from stridewise.compat.capture import OptimizedModule
from stridewise.compat.schemas import Operator, argument_names
from stridewise.errors import ArgumentTypeError
from stridewise.planning.policy import Policy
from stridewise.pytorch.backend import backend, policy_of
from stridewise.pytorch.reporting import recording, silence
from stridewise.runtime import weights

_MAX_CHECKED = 1024


def _signature(item: Any) -> Hashable:
    if isinstance(item, torch.Tensor):
        return item.shape, item.layout is torch.strided and item.stride(), item.dtype, item.device, item.requires_grad
    if isinstance(item, list | tuple | dict):
        return tuple(map(_signature, item.values() if isinstance(item, dict) else item))
    return item if isinstance(item, int | float | str) else type(item).__name__


def _call_strictly(function: Callable[..., Any], checked: set[Hashable], mode: Hashable, args: Any, kwargs: Any) -> Any:
    """Dynamo may never call the backend. So the first call of each kind is watched for work that it left to eager."""
    key = (mode, torch.is_grad_enabled(), _signature((args, kwargs)))
    if key in checked or recording.current() is not None:
        return function(*args, **kwargs)
    with recording.Recorder(timed=False, strict=True).recording():
        result = function(*args, **kwargs)
    if len(checked) >= _MAX_CHECKED:
        checked.clear()
    checked.add(key)
    return result


class StrictModule(OptimizedModule):
    """A compiled module that raises on work that was not captured."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_strictly(super().__call__, vars(self).setdefault("_checked", set()), self.training, args, kwargs)


def compile(model: Any, policy: Policy | None = None, **kwargs: Any) -> Any:
    """`torch.compile(model, backend="stridewise")` for a module or a function. `kwargs` go to `torch.compile`."""
    if not callable(model):
        raise ArgumentTypeError(f"compile: expected a module or a function, but got {type(model).__name__}")
    if not isinstance(policy, Policy | None):
        raise ArgumentTypeError(f"compile: policy must be a Policy, but got {type(policy).__name__}")
    options = (policy.as_options() if policy else {}) | (kwargs.pop("options", None) or {})
    policy = policy_of(options, kwargs.pop("mode", None))
    compiled = torch.compile(model, backend=backend, options=policy.as_options(), **kwargs)
    if policy.fallback:  # a module is watched as `torch.compile` makes it
        return compiled if isinstance(compiled, OptimizedModule) else silence.watched(model, compiled)
    if isinstance(compiled, OptimizedModule):
        object.__setattr__(compiled, "__class__", StrictModule)
        return compiled
    checked: set[Hashable] = set()

    @functools.wraps(model, updated=())
    def strict(*args: Any, **keywords: Any) -> Any:
        return _call_strictly(compiled, checked, None, args, keywords)

    return strict


def _was_exported_to_train(module: torch.fx.GraphModule) -> bool:
    def trains(node: torch.fx.Node) -> bool:
        names = argument_names(node.target) if isinstance(node.target, Operator) else ()
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        return given.get("training", given.get("train")) is True

    return any(map(trains, module.graph.nodes)) or any(hasattr(part, "fake_quant_enabled") for part in module.modules())


def _is_inference(compiled: Any) -> bool:
    """A module from `torch.export` or torchao has its mode in its graph: it replaces `eval()`, and stays `training`."""
    method = inspect.unwrap(compiled, stop=inspect.ismethod)
    model = method.__self__ if inspect.ismethod(method) else compiled
    if not isinstance(model, torch.nn.Module):
        return False
    exported = [part for part in model.modules() if isinstance(part, torch.fx.GraphModule) and "train" in vars(part)]
    if not model.training or not exported:
        return not model.training
    inside = {param for part in exported for param in part.parameters()}
    others_train = any(param.requires_grad and param not in inside for param in model.parameters())
    return not others_train and not any(map(_was_exported_to_train, exported))


def warmup(compiled: Callable[..., Any], *inputs: Any, **keywords: Any) -> None:
    """Capture, plan and pack ahead of traffic, by one call, with inputs by position or by name.

    A module in `eval()` mode, or one that was exported or quantised in it, is called without gradients.
    """
    if not callable(compiled):
        raise ArgumentTypeError(f"warmup: expected a compiled module or function, but got {type(compiled).__name__}")
    with torch.set_grad_enabled(torch.is_grad_enabled() and not _is_inference(compiled)):
        compiled(*inputs, **keywords)


def refresh(compiled: Callable[..., Any]) -> None:
    """Read frozen weights again at the next call. Live weights never need it.

    A function's weights cannot be listed, so it applies to every compiled model in the process.
    """
    if not callable(compiled):
        raise ArgumentTypeError(f"refresh: expected a compiled module or function, but got {type(compiled).__name__}")
    weights.invalidate()
