"""Photographs in, class names out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stridewise.errors import ArgumentError
from stridewise.optional import require

_IMAGENET_CLASSES = 1000


def read_image(path: Path, shape: tuple[int, ...], config: Mapping[str, Any]) -> Tensor:
    """The image resized, cropped and normalised as timm's `config` says, or else as is usual for ImageNet."""
    data = require("timm.data", "--image", extra="models")
    from PIL import Image, ImageOps

    if len(shape) != 3 or shape[0] != 3:
        raise ArgumentError(f"--image needs a model that takes 3 x height x width, but the shape is {list(shape)}")
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"cannot read the image {path}: {error}") from error
    return data.create_transform(**data.resolve_data_config({"input_size": shape}, config))(image)


def top_five(logits: Tensor) -> list[tuple[str, float]]:
    """The likeliest classes of one sample, with their probabilities. A thousand classes are taken to be ImageNet's."""
    best = logits.float().softmax(0).topk(min(5, len(logits)))
    if len(logits) == _IMAGENET_CLASSES:
        classes = require("timm.data", "--image", extra="models").ImageNetInfo()
        names = [classes.index_to_description(index).split(",")[0] for index in best.indices.tolist()]
    else:
        names = [f"class {index}" for index in best.indices.tolist()]
    return list(zip(names, best.values.tolist(), strict=True))
