"""One thing to measure, and the files through which its workers share it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stridewise.bench.kept import Shelf
from stridewise.bench.models.spec import ModelSpec


@dataclass(frozen=True)
class Case:
    spec: ModelSpec
    train: bool = False
    freeze_norm: bool = False
    tune: bool = False
    fallback: bool = True
    dropout: bool = False
    precision: Literal["highest", "high"] = "highest"  # ours; never left to a switch that a model's code may have set

    def __post_init__(self) -> None:
        if self.train:
            self.spec.check_trainable()

    @property
    def mode(self) -> str:
        if not self.train:
            return "inference"
        return ("fine-tuning" if self.freeze_norm else "training") + " with dropout" * self.dropout


@dataclass(frozen=True)
class CaseFiles:
    """One worker builds the model and writes these, so that all have the same weights whatever a factory does."""

    folder: Path
    shelf: Shelf
    source: Path = Path()  # the folder of the converted model that this contender reads; or a file to run as it is
    calls: int = 1  # each has its own inputs, and they are timed as one

    @property
    def state(self) -> Path:
        return self.folder / "state.pt"

    @property
    def inputs(self) -> Path:
        """As NumPy arrays, for those who run without torch."""
        return self.inputs_of(0)

    def inputs_of(self, call: int) -> Path:
        return self.folder / f"inputs{call or ''}.npz"

    @property
    def calibration(self) -> Path:
        """The same, each stacked over the batches to calibrate on."""
        return self.folder / "calibration.npz"

    def outputs(self, contender: str, variant: int = 0) -> Path:
        return self.folder / f"{contender}-{variant}.npz"
