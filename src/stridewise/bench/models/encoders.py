"""Text, vision and speech encoders from Hugging Face's transformers, and inputs for them."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.terminal import one_line
from stridewise.errors import ArgumentError
from stridewise.optional import require

_TOKENS = 128
_FRAMES = 500
_SAMPLES = 80_000  # five seconds at 16 kHz
_SEQUENCES = ("input_ids", "input_features", "input_values")


def is_encoder(name: str) -> bool:
    """Whether a MODEL argument is OWNER/NAME or a folder. timm's folders have a configuration too, of another kind."""
    config = Path(name, "config.json")
    if config.is_file() and b"model_type" in config.read_bytes():
        return True
    return "/" in name and ":" not in name and not name.startswith("timm/")


class Encoder(nn.Module):
    """A transformers model with positional inputs and a tuple of tensors as its result, as exporters need."""

    def __init__(self, model: Any, input_names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        result = self.model(**dict(zip(self.input_names, inputs, strict=True)))
        return {name: value for name, value in result.items() if isinstance(value, Tensor)}

    @property
    def takes_sequences(self) -> bool:
        return any(name in _SEQUENCES for name in self.input_names)

    @property
    def image_shape(self) -> tuple[int, ...]:
        config = getattr(self.model.config, "vision_config", self.model.config)
        size = getattr(config, "image_size", 224)
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)

    def draw(self, name: str, spec: ModelSpec) -> Tensor:
        """A random value for one of the inputs that are sequences."""
        config, batch, length = self.model.config, spec.batch or 1, spec.sequence_length
        if name == "input_values" and hasattr(config, "num_mel_bins"):  # a spectrogram in place of the waveform
            return torch.randn(batch, length or config.max_length, config.num_mel_bins)
        if name == "input_values":
            return torch.randn(batch, length or _SAMPLES)
        if name == "input_features" and hasattr(config, "num_mel_bins"):  # the stem halves the frames
            return torch.randn(batch, config.num_mel_bins, length or 2 * config.max_source_positions)
        if name == "input_features":
            if not hasattr(config, "feature_projection_input_dim"):
                raise ArgumentError(f"cannot tell the shape of {spec.name}'s features; name a factory that gives them")
            return torch.randn(batch, length or _FRAMES, config.feature_projection_input_dim)
        config = config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        limit = limit if limit and limit > 0 else None
        length = length or min(_TOKENS, limit or _TOKENS)
        if limit and length > limit:
            raise ArgumentError(f"--sequence-length {length}: {spec.name} has positions for {limit} tokens")
        if name == "input_ids":
            return torch.randint(config.vocab_size, (batch, length))
        # A padded batch, as a server sees: the first row is full, and the others shorten towards a half.
        lengths = length - torch.arange(batch) * length // (2 * batch)
        return (torch.arange(length) < lengths[:, None]).long()


def load_encoder(name: str, pretrained: bool) -> Encoder:
    """The named model without its head, and without its decoder if it has one."""
    if (name.startswith(("/", ".")) or Path(name).is_dir()) and not Path(name, "config.json").is_file():
        raise ArgumentError(f"{name} is not a folder with a config.json, as save_pretrained writes")
    transformers = require("transformers", f"the model name {name!r}", extra="transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache, config.return_dict = False, True
        if pretrained:
            model = transformers.AutoModel.from_pretrained(name, config=config, trust_remote_code=False)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # the hub's errors have no common base
        raise ArgumentError(f"transformers could not load {name!r}: {one_line(error)}") from error
    names = [model.main_input_name]
    if config.is_encoder_decoder and names != ["pixel_values"]:  # a detector's encoder takes no image
        model = model.get_encoder()
    if names[0] not in (*_SEQUENCES, "pixel_values"):
        raise ArgumentError(f"{name} takes {names[0]}, which is no text, image or sound; name a factory that gives it")
    if names == ["input_ids"]:
        accepted = inspect.signature(model.forward).parameters
        names += [other for other in ("attention_mask", "pixel_values") if other in accepted]
    return Encoder(model, tuple(names))
