"""Converted models, kept in a folder from run to run under names that change with all that went into them."""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stridewise.bench.machine import version_of
from stridewise.errors import ArgumentError


def open_folder(folder: Path) -> Path:
    """Make the folder of `--keep`. A read-only one still serves what it holds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"--keep: cannot make the folder {folder}: {error.strerror}") from None
    return folder.resolve()


@dataclass(frozen=True)
class Shelf:
    """The conversions of one model."""

    folder: Path
    fingerprint: str  # of the model, its inputs and its calibration data

    def get(self, name: str, write: Callable[[Path], object], packages: Sequence[str], source: str = "") -> Path:
        """The folder that `write` fills, now or in an earlier run.

        `packages` are those that do the converting, and `source` names the conversion that this one starts from.
        """
        recipe = Path(inspect.getfile(write)).read_bytes()
        key = repr((self.fingerprint, source, recipe, [version_of(package) for package in packages]))
        entry = self.folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
        if entry.is_dir():
            return entry
        if not os.access(self.folder, os.W_OK):
            raise ArgumentError(f"--keep: cannot write in {self.folder}")
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=self.folder) as scratch:
            made = Path(scratch, name)
            made.mkdir()
            write(made)
            try:
                made.rename(entry)  # all at once, so that an interrupted run leaves no half of a model
            except OSError:
                if not entry.is_dir():  # if it is, another run was quicker
                    raise
        return entry
