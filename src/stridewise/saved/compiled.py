"""An ONNX model, compiled to a saved file in the cache. A hit imports neither onnx nor llvmlite.

The file also has the model without its weights, and says where those lie. So when a call needs another program, the
file is made anew from itself, whatever has become of the source.
"""

import gc
import json
import operator
import os
import threading
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stridewise import errors, optional
from stridewise.planning.switches import Switches, of_cpu
from stridewise.saved import digests
from stridewise.saved.code import Code
from stridewise.saved.format import VERSION, SavedFile
from stridewise.saved.model import Model, Plan, Refusal
from stridewise.store import BlobStore

if TYPE_CHECKING:
    from stridewise.planning.policy import Policy

model_store = BlobStore("models", max_bytes=4 << 30)
LOCATIONS = ".locations"  # ends the key of the list of a model's files of external data
FROM_BYTES = "<ONNX model>"
_MOST_REFUSALS = 64
_WORTH_COLLECTING = 2 << 20  # bytes of a file


class Source(NamedTuple):
    """An ONNX model without the data of its large tensors; and by their number, each one's dtype and bytes."""

    skeleton: bytes
    tensors: Mapping[int, tuple[str, np.ndarray]]


class Kind(NamedTuple):
    """What the calls that one program serves have in common, besides what its guards check."""

    ranks: list[int]
    is_loose: bool  # do sizes of one name differ?
    settings: list[list[Any]]  # the place of an input, and its bytes in hexadecimal


class _Entry:
    """A file of the cache, open and started."""

    def __init__(self, file: SavedFile, code: Code) -> None:
        self.file, self.code, self.is_staged = file, code, file.description["staged"]
        self.programs = file.description["onnx"]["programs"]
        self.kinds = [Kind(*program["kind"]) for program in self.programs]
        self.settings = sorted({place for kind in self.kinds for place, _ in kind.settings})
        weakref.finalize(self, file.__exit__).atexit = False


class _NotCached(Exception):
    pass


def _compiler() -> Any:
    return optional.require("stridewise.saved.export.on_demand", "load: an ONNX model", "onnx")


def _source_in(file: SavedFile, only_spare: bool = False) -> Source:
    """A tensor is spare if no program reads it, and so no code has checked it."""
    tensors = {}
    for number, dtype, offset, size, crc32, is_spare in file.description["onnx"]["tensors"]:
        if is_spare or not only_spare:
            file.read_into(data := np.empty(size, np.uint8), offset)
            if zlib.crc32(data.data) != crc32:
                raise file.damaged("its weights do not match their checksums")
            tensors[number] = dtype, data
    return Source(file.part("onnx"), tensors)


class Compiled(Model):
    """An ONNX model. Its ports have the shapes that it declares.

    Attributes:
        declared: What the model says about its ports and about itself, in ONNX's own terms.
    """

    def __init__(
        self,
        path: str,
        digest: str,
        threads: int,
        policy: "Policy | None",
        source: Source | None,
        overridden: tuple[str, ...] = (),
        switches: Switches | None = None,
    ) -> None:
        """Without a source, it raises `_NotCached` unless the cache has the model.

        torch's `switches` are read once, so that programs which are added later have the same precision.
        """
        self.path, self.threads, self._version = path, threads, VERSION
        self._digest, self._policy, self._overridden = digest, policy, overridden
        self._switches = Switches() if policy and policy.float32_precision else switches or of_cpu()
        self._key = digests.of_parts(digest, overridden, self._switches, digests.of_circumstances(threads, policy))[:40]
        self._entry: _Entry | None = None
        self._source: Source | None = None  # until there is an entry
        self._seed: int | None = None  # likewise
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may leave one held
        self._refused: dict[Any, tuple[type[errors.Error], str]] = {}
        if entry := self._cached():
            self._use(entry)
        elif source is None:
            raise _NotCached
        elif pieces := (compiler := self._compiler_of(source)).guessed():
            self._use(self._stored(pieces))
        else:
            self._describe(compiler.description())
            self._source, self.target = source, compiler.target
        self.declared: dict[str, Any] = self._description["onnx"]["declared"]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the whole model, which may never have been a file."""
        source = self._whole()
        return Compiled, (self.path, self._digest, self.threads, self._policy, source, self._overridden, self._switches)

    def __copy__(self) -> "Compiled":
        return self

    def overriding(self, names: tuple[str, ...]) -> "Compiled":
        """The same model, but with these initializers among its inputs."""
        return Compiled(self.path, self._digest, self.threads, self._policy, self._whole(), names, self._switches)

    def steps(self) -> list[list[dict[str, Any]]]:
        return json.loads(self._entry.file.part("steps"))[self.target] if self._entry else []

    def seed(self, number: int) -> None:
        with self._lock():
            self._seed = operator.index(number) % (1 << 63)
            if self._entry:
                self._entry.code.seed(self._entry.code.handle, self._seed)

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _whole(self) -> Source:
        source, entry = self._source, self._entry
        return source or _source_in(entry.file)  # type: ignore[union-attr]

    def _compiler_of(self, source: Source) -> Any:
        return _compiler().Compiler(
            self.path, source, self._overridden, self._key, self.threads, self._policy, self._switches
        )

    def _opened(self, file: SavedFile) -> _Entry:
        try:
            with file.checked():
                if file.description["onnx"]["key"] != self._key:
                    raise file.damaged("it is another model's")
                _source_in(file, only_spare=True)
                return _Entry(file, self._started(file))
        except BaseException:
            file.__exit__()
            raise

    def _cached(self) -> _Entry | None:
        """None too if it is the one in use."""
        try:
            file = SavedFile(str(model_store.folder / self._key))
            if self._entry and self._entry.file.seal == file.seal:
                file.__exit__()
                return None
            entry = self._opened(file)
        except errors.FileError as error:
            if os.path.lexists(model_store.folder / self._key):
                model_store.warn(f"cannot be read ({error})")
            return None
        except errors.UnsupportedError:  # it is for another processor, or compiling will say why nothing can run
            return None
        except errors.FormatError:
            model_store.warn(f"has a damaged file, {model_store.subfolder}/{self._key}")
            return None
        model_store.touch(self._key)
        return entry

    def _stored(self, pieces: Sequence[Any]) -> _Entry:
        if (descriptor := model_store.place(self._key, pieces)) is None:
            import tempfile

            try:
                with tempfile.TemporaryFile() as file:
                    file.writelines(pieces)
                    file.flush()
                    descriptor = os.dup(file.fileno())
            except OSError as error:
                raise errors.FileError.of(error, "write", "the compiled model to a temporary file") from None
        return self._opened(SavedFile(str(model_store.folder / self._key), descriptor))

    def _use(self, entry: _Entry) -> None:
        """Calls that are under way finish on the old code, which their plans keep."""
        if self._entry:
            self._seed = self._entry.code.seed(self._entry.code.handle, 0)
        if self._seed is not None:
            entry.code.seed(entry.code.handle, self._seed)
        if not self._entry:
            self._describe(entry.file.description)
        self._entry, self._source, self.target = entry, None, entry.code.target
        self._settings, self._plans = entry.settings, {}

    def _collect(self) -> None:
        """The compiler's graphs have cycles, which would keep a second copy of the weights."""
        if self._entry and self._entry.file.size > _WORTH_COLLECTING:
            gc.collect()

    def _is_loose(self, arrays: Sequence[np.ndarray]) -> bool:
        sizes: dict[str, int] = {}
        pairs = (pair for port, x in zip(self.inputs, arrays, strict=True) for pair in zip(port.shape or (), x.shape))  # noqa: B905
        return any(sizes.setdefault(name, size) != size for name, size in pairs if isinstance(name, str))

    def _served(self, entry: _Entry | None, arrays: Sequence[np.ndarray]) -> Plan | None:
        """None if it takes another program."""
        if entry is None:
            return None
        shapes, ranks, is_loose = [x.shape for x in arrays], [x.ndim for x in arrays], self._is_loose(arrays)
        for number, kind in enumerate(entry.kinds):
            is_set_so = all(arrays[place].tobytes().hex() == value for place, value in kind.settings)
            if kind.ranks == ranks and kind.is_loose == is_loose and is_set_so:
                plan = self._fitted(entry.code, number, shapes, entry.is_staged)
                if not isinstance(plan, Refusal):
                    values = (word for place in entry.settings for word in (place, arrays[place].tobytes()))
                    self._remembered(plan, [*shapes, *values])
                    if entry is not self._entry:  # it has been replaced meanwhile, and must not be kept alive
                        self._plans = {}
                    return plan
                if plan.is_rule:
                    raise self._refusal(arrays, plan.needs)
        return None

    def _plan_for(self, arrays: Sequence[np.ndarray]) -> Plan:
        for port, x in zip(self.inputs, arrays, strict=True):
            stated = x.shape if port.shape is None else port.shape
            if len(stated) != x.ndim or any(
                isinstance(a, int) and a != b for a, b in zip(stated, x.shape, strict=True)
            ):
                raise self._refusal(arrays, f"{port.name!r} to have the shape that it declares")
        if plan := self._served(self._entry, arrays):
            return plan
        with self._lock():
            if plan := self._served(self._entry, arrays):
                return plan
            other = self._cached()  # another process may have met such a call
            if other and self._served(other, arrays):
                self._use(other)
            else:
                programs = [program for entry in (other, self._entry) if entry for program in entry.programs]
                del other
                self._use(self._stored(self._extended(programs, arrays)))
                self._collect()
            plan = self._served(self._entry, arrays)
        assert plan, "a program does not take the call that it was made for"
        return plan

    def _extended(self, programs: Sequence[Any], arrays: Sequence[np.ndarray]) -> list[Any]:
        """The file with a program for this call too. A refusal is remembered, for it has cost a trace."""
        call = tuple((x.shape, hash(x.tobytes()) if x.ndim <= 1 else None) for x in arrays)
        if refused := self._refused.get(call):
            raise refused[0](refused[1])
        programs = [program for number, program in enumerate(programs) if program not in programs[number + 1 :]]
        try:
            return self._compiler_of(self._whole()).extended(programs, arrays, self._is_loose(arrays))
        except (errors.ShapeError, errors.UnsupportedError, errors.NoPlanError) as error:
            if len(self._refused) >= _MOST_REFUSALS:
                self._refused = {}
            self._refused[call] = type(error), str(error)
            raise


def load_onnx(given: str | bytes, threads: int, policy: "Policy | None") -> Compiled:
    """From a path or from bytes."""
    if isinstance(given, bytes):
        path, digest = FROM_BYTES, digests.of_bytes(given, threads)
    else:
        path, digest = os.path.abspath(given), digests.of_file(given, threads)
        locations = json.loads(model_store.get(digest[:40] + LOCATIONS) or "[]")
        digest = digests.with_data(digest, path, locations, threads)
    try:
        return Compiled(path, digest, threads, policy, None)
    except _NotCached:
        pass
    source, digest = _compiler().read(path, given if isinstance(given, bytes) else None, threads)
    model = Compiled(path, digest, threads, policy, source)
    del source
    model._collect()
    return model
