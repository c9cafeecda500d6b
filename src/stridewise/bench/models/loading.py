"""Builds the model and the inputs that a command line names."""

import contextlib
import difflib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stridewise.bench.kept import Shelf, open_folder
from stridewise.bench.models import int8
from stridewise.bench.models.encoders import Encoder, is_encoder, load_encoder
from stridewise.bench.models.fingerprint import fingerprint
from stridewise.bench.models.images import read_image
from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.terminal import one_line
from stridewise.errors import ArgumentError, ArgumentTypeError
from stridewise.optional import require

Inputs = tuple[Any, ...]

_DEFAULT_SHAPE = (3, 224, 224)
_CALIBRATION_SAMPLES = 8
_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def load_model(spec: ModelSpec, calibrate: bool = True, keep: Path | None = None) -> tuple[nn.Module, Inputs]:
    """The model in eval mode and its positional inputs, seeded, in the spec's dtype and on its device.

    An int8 model is quantised here, or found in the folder `keep`. `calibrate=False` leaves the norms' statistics
    unscaled, which saves a forward pass.
    """
    model, inputs, calibration = load_float_model(spec, scale_norms=calibrate)
    if spec.quantized:
        try_model(spec.name, model, inputs)
        if keep is None:
            model = int8.quantize(model, calibration)
        else:
            shelf = Shelf(open_folder(keep), fingerprint(model, map_tensors(torch.clone, inputs), calibration))
            model = int8.read_quantized(int8.quantize_onto(shelf, lambda: (model, calibration)))
    return to_channels_last(model, inputs) if spec.channels_last else (model, inputs)


def load_float_model(spec: ModelSpec, scale_norms: bool = True) -> tuple[nn.Module, Inputs, list[Inputs]]:
    """The model before any quantisation or change of format, its inputs, and for int8 the batches to calibrate on.

    `scale_norms=False` saves a forward pass, for a caller that will load other weights.
    """
    device = _device(spec.device)
    dtype = getattr(torch, spec.float_dtype)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, examples = _build(spec)
        randomized = [] if spec.pretrained or spec.as_built else randomize_norms(model)
        batches = [_make_inputs(spec, model, examples)]
        if spec.quantized:  # random inputs are drawn afresh, so that the error is measured on data not seen before
            given = spec.image or (examples is not None and spec.shape is None)
            count = 1 if given else -(-_CALIBRATION_SAMPLES // (spec.batch or 1))
            batches += [_make_inputs(spec, model, examples) for _ in range(count)]
    with contextlib.suppress(NotImplementedError):  # a module that torch.export made has one mode, and says so
        model.eval()
    model = model.to(device, dtype)
    inputs, *calibration = map_tensors(lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), batches)
    if scale_norms and randomized:
        _scale_norms(spec.name, model, inputs, randomized)
    return model, inputs, calibration


def is_factory(name: str) -> bool:
    return ":" in name and not name.startswith(_TIMM_SOURCES)


def _build(spec: ModelSpec) -> tuple[nn.Module, Inputs | None]:
    """The model, and its example inputs if it brings any. Each kind of MODEL argument is told apart here."""
    if is_encoder(spec.name):
        return load_encoder(spec.name, spec.pretrained), None
    if is_factory(spec.name):
        return _from_factory(spec.name, spec.pretrained)
    return _from_timm(spec.name, spec.pretrained), None


def autocast(spec: ModelSpec) -> contextlib.AbstractContextManager[Any]:
    """The context in which the model's forward pass runs."""
    if not spec.autocast:
        return contextlib.nullcontext()
    return torch.autocast(spec.device.partition(":")[0], getattr(torch, spec.dtype))


def check_trainable(name: str, model: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ArgumentError(f"--train: {name} has no parameter that requires a gradient")


def try_model(name: str, model: Callable[..., Any], inputs: Inputs) -> Any:
    """Eager's output. A model that rejects its input is the user's mistake, and is reported as one."""
    try:
        with torch.no_grad():
            return model(*inputs)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        shapes = ", ".join(str(list(x.shape)) for x in tensors_in(inputs))
        raise ArgumentError(f"{name} does not run in eager PyTorch on input {shapes}: {one_line(error)}") from error


@torch.no_grad()
def randomize_norms(model: nn.Module) -> list[nn.Module]:
    """Randomise the per-channel statistics, scales and biases that are still at a constant initial value.

    Libraries start some scales at or near zero, which hides whole branches from a comparison of outputs.
    Returns the modules whose running variance was randomised.
    """
    randomized = []
    for module in model.modules():
        tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if hasattr(module, "running_var"):
            tensors |= dict(module.named_buffers(recurse=False))
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() or tensor.numel() == 0:
                continue
            if tensor.squeeze().dim() > 1 or tensor.min() != tensor.max():
                continue
            if "bias" in name or "mean" in name:
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
            else:
                tensor.uniform_(0.5, 1.5)
            if name == "running_var":
                randomized.append(module)
    return randomized


def _scale_norms(name: str, model: nn.Module, inputs: Inputs, norms: list[nn.Module]) -> None:
    """Scale each norm's random statistics to the size of its input.

    Otherwise the signal fades in a deep net until the output depends on the last biases alone, and a wrong early
    layer would pass any check. One factor serves a whole layer: exact statistics would make the net amplify rounding.
    """

    def rescale(norm: Any, arguments: Inputs) -> None:
        hooks.pop(norm).remove()
        power = arguments[0].float().square().mean().item() if arguments else 0.0
        power = float(f"{power:.1e}")  # the last digits vary with the thread count, and the weights should not
        if torch.finfo(norm.running_var.dtype).tiny < power < torch.finfo(norm.running_var.dtype).max / 2:
            norm.running_var *= power
            norm.running_mean *= power**0.5

    hooks = {norm: norm.register_forward_pre_hook(rescale) for norm in norms}
    try_model(name, model, map_tensors(torch.clone, inputs))
    for hook in hooks.values():
        hook.remove()


def to_channels_last(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """Convert the model, in place, and its 4-D and 5-D inputs."""

    def convert(x: Tensor) -> Tensor:
        return x.to(memory_format=_CHANNELS_LAST[x.dim()]) if x.dim() in _CHANNELS_LAST else x

    for parameter in model.parameters():  # Module.to takes one format, and fails on a mix of ranks
        parameter.data = convert(parameter.data)
    return model, map_tensors(convert, inputs)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and mappings, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its tuples, lists and dictionaries."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdigit()):
        raise ArgumentError(f"--device expects cpu, cuda or cuda:N, but got {name!r}")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(f"--device {name}: torch sees {count} CUDA devices")
    return torch.device(name.rstrip(":"))


def _from_timm(name: str, pretrained: bool) -> nn.Module:
    timm = require("timm", f"the model name {name!r}", extra="models")
    name = name.removeprefix("timm/")
    if not name.startswith(_TIMM_SOURCES) and not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        kinds = "a timm name, a Hugging Face OWNER/NAME or package.module:factory"
        hint = f"did you mean {', '.join(close)}?" if close else f"give {kinds}"
        raise ArgumentError(f"timm has no model {name!r}; {hint}")
    try:
        return timm.create_model(name, pretrained=pretrained)
    except Exception as error:  # the hub's errors have no common base
        raise ArgumentError(f"timm could not load {name!r}: {one_line(error)}") from error


def _from_factory(name: str, pretrained: bool) -> tuple[nn.Module, Inputs | None]:
    factory = _import_factory(name)
    try:
        made = factory(**_weight_arguments(factory, pretrained))
    except Exception as error:  # the user's code may raise anything
        raise ArgumentError(f"calling {name} raised {one_line(error)}") from error
    match made:
        case nn.Module():
            return made, None
        case (nn.Module() as model, tuple() | list() as examples):
            return model, tuple(examples)
        case (nn.Module() as model, example):
            return model, (example,)
    raise ArgumentTypeError(f"{name} must return a module or (module, inputs), but returned {type(made).__name__}")


def _import_factory(name: str) -> Callable[..., Any]:
    module, _, path = name.partition(":")
    if os.getcwd() not in sys.path:  # a console script, unlike `python -m`, does not search the current folder
        sys.path.append(os.getcwd())
    try:
        found: Any = importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except Exception as error:  # importing runs the user's code
        raise ArgumentError(f"cannot import {name} as package.module:factory: {one_line(error)}") from error
    if not callable(found) or isinstance(found, nn.Module):
        raise ArgumentTypeError(f"{name} must be a function or class that builds a model, not {type(found).__name__}")
    return found


def _weight_arguments(factory: Callable[..., Any], pretrained: bool) -> dict[str, Any]:
    """Ask for trained weights, or for no download, in whichever of the usual spellings the factory takes."""
    spellings: dict[str, Any] = {"pretrained": pretrained}
    spellings |= {"weights": "DEFAULT"} if pretrained else {"weights_backbone": None}
    parameters = inspect.signature(factory).parameters
    return {name: value for name, value in spellings.items() if name in parameters}


def _make_inputs(spec: ModelSpec, model: nn.Module, examples: Inputs | None) -> Inputs:
    if spec.sequence_length and not (isinstance(model, Encoder) and model.takes_sequences):
        raise ArgumentError(f"--sequence-length is for Hugging Face's text and speech encoders, not for {spec.name}")
    if isinstance(model, Encoder):
        if (spec.shape or spec.image) and "pixel_values" not in model.input_names:
            raise ArgumentError(f"{spec.name} takes no image, so no --size, --shape or --image; use --sequence-length")
        return tuple(
            _make_images(spec, {"input_size": model.image_shape}) if name == "pixel_values" else model.draw(name, spec)
            for name in model.input_names
        )
    if examples is not None and spec.shape is None and spec.image is None:
        if (batch := spec.batch) is None:
            return examples
        return map_tensors(lambda x: x[torch.arange(batch) % len(x)] if x.dim() and len(x) else x, examples)
    if examples is not None and len(examples) != 1:
        raise ArgumentError(f"--size, --shape and --image replace one input, but {spec.name} gives {len(examples)}")
    return (_make_images(spec, getattr(model, "pretrained_cfg", {})),)


def _make_images(spec: ModelSpec, config: Mapping[str, Any]) -> Tensor:
    shape = spec.shape or config.get("input_size", _DEFAULT_SHAPE)
    if spec.image is None:
        return torch.randn(spec.batch or 1, *shape)
    return read_image(spec.image, shape, config).repeat(spec.batch or 1, 1, 1, 1)
