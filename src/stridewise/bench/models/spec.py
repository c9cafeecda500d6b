"""The description of a model and its input. It needs no torch, and can be sent to another process."""

from dataclasses import dataclass
from pathlib import Path

from stridewise.errors import ArgumentError


@dataclass(frozen=True)
class ModelSpec:
    """What `load_model` builds. A `batch`, `shape` or `sequence_length` of None means the model's own."""

    name: str
    batch: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str = "float32"
    device: str = "cpu"
    channels_last: bool = False
    pretrained: bool = False
    image: Path | None = None
    sequence_length: int | None = None
    autocast: bool = False
    as_built: bool = False  # randomise no norm, for these weights will be used

    def __post_init__(self) -> None:
        if self.autocast and self.dtype not in ("bfloat16", "float16"):
            raise ArgumentError(f"--autocast needs --dtype bfloat16 or float16, but got {self.dtype}")
        if self.quantized and self.device != "cpu":
            raise ArgumentError(f"--dtype int8 runs on the CPU only, but got --device {self.device}")

    @property
    def quantized(self) -> bool:
        return self.dtype == "int8"

    @property
    def float_dtype(self) -> str:
        """The type of the inputs, and of the weights before any quantisation."""
        return "float32" if self.quantized or self.autocast else self.dtype

    def check_trainable(self) -> None:
        if self.quantized:
            raise ArgumentError("--train needs a float type: an int8 model has no gradients")
