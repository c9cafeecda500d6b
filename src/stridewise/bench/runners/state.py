"""One process builds the model and writes its state; the others read it, so that all compute the same."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.models import loading
from stridewise.bench.models.encoders import Encoder
from stridewise.bench.models.fingerprint import fingerprint
from stridewise.bench.models.loading import Inputs, map_tensors, tensors_in, try_model
from stridewise.errors import ArgumentError


def prepare(case: Case, files: CaseFiles, threads: int | None, keeping: bool) -> tuple[dict[str, Any], str]:
    """Build the model and write its state. Returns facts about the case, and for `keeping` the model's fingerprint."""
    spec, threads = case.spec, threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    model, inputs, calibration = loading.load_float_model(spec)
    if not list(tensors_in(try_model(spec.name, model, inputs))):
        raise ArgumentError(f"{spec.name} returns no tensor, so its output cannot be checked")
    if case.train:
        loading.check_trainable(spec.name, model)
    digest = fingerprint(model, map_tensors(torch.clone, inputs), calibration) if keeping else ""
    formats = [False]
    if spec.channels_last or any(x.dim() in (4, 5) for x in tensors_in((inputs, list(model.parameters())))):
        try:
            try_model(spec.name, *loading.to_channels_last(model, inputs))
            formats.append(True)
        except ArgumentError:  # a model that calls `view` on an activation may work in one format only
            if spec.channels_last:
                raise
    state = {"weights": model.state_dict(), "inputs": inputs, "calibration": calibration, "formats": formats}
    torch.save(state, files.state)
    np.savez(files.inputs, **as_arrays(inputs))
    if batches := [as_arrays(batch) for batch in calibration]:
        stacked: dict[str, Any] = {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}
        np.savez(files.calibration, **stacked)
    shapes = [list(x.shape) for x in tensors_in(inputs)]
    gpu = None if spec.device == "cpu" else torch.cuda.get_device_name(spec.device)
    return {"threads": threads, "shapes": shapes, "gpu": gpu}, digest


def as_array(x: Tensor) -> np.ndarray:
    """A copy, with half types widened: NumPy has no bfloat16."""
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    return x.detach().to("cpu", dtype, copy=True).numpy()


def as_arrays(inputs: Inputs) -> dict[str, Any]:
    return {f"input{index}": as_array(x) for index, x in enumerate(tensors_in(inputs))}


def read_state(files: CaseFiles) -> dict[str, Any]:
    return torch.load(files.state, mmap=True, weights_only=False)  # written by `prepare`, in a private folder


def load_float(case: Case, files: CaseFiles) -> tuple[nn.Module, Inputs]:
    model, _, _ = loading.load_float_model(dataclasses.replace(case.spec, image=None), scale_norms=False)
    state = read_state(files)
    model.load_state_dict(state["weights"])
    if case.train:
        _train(model, case)
    return model, map_tensors(torch.clone, state["inputs"])


def _train(model: nn.Module, case: Case) -> None:
    """Dropout is off unless it is asked for: Inductor draws its own random numbers, and then cannot be checked."""
    if case.dropout or not isinstance(model, Encoder):  # transformers drop out in any module that is in training mode
        model.train()
    for module in model.modules():
        if any(word in type(module).__name__ for word in ("Dropout", "DropPath", "StochasticDepth")):
            module.train(case.dropout)
        elif hasattr(module, "running_mean"):
            module.train(not case.freeze_norm)
