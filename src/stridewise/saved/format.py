"""The saved model's file, as docs/reference/saved-format.md defines it. Every later release must read every version."""

import contextlib
import enum
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from stridewise.errors import ArgumentError, Error, FileError, FormatError, MissingFileError, UnsupportedError
from stridewise.system import host, read_at

FORMAT, VERSION = "stridewise", 2
MAX_HEADER, MAX_PART = 8 << 20, 256 << 20  # bytes; a part is code, or the description of the steps, once inflated
MAX_TENSORS, MAX_PORTS, MAX_PROGRAMS, MAX_BATCH_SIZES = 65_536, 1024, 256, 64
MAX_RANK = 32  # of an input or an output
_LENGTH, _CRC = 8, 4  # bytes at the file's start, and at its end
_START = b'{"__metadata__":{"format":"stridewise"'  # of every header
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"PK\3\4": "it is a zip archive, as PyTorch writes; a .pt2 file must go through stridewise.export first",
}


class Status(enum.IntEnum):
    """What the entry points return."""

    OK, ARGUMENT, UNREADABLE, DAMAGED, NO_TARGET, NO_MEMORY, BAD_INDEX, ZERO_DIVISOR, ASSERTION, SHAPE, AGAIN = range(
        11
    )


STATUS_BITS = 8  # above them, `run_timed` gives the number of the assertion that has failed


class Tensor(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    data: Any  # bytes, or an array of them


def compressed(data: bytes) -> tuple[Tensor, dict[str, int]]:
    """A part, and the entries that its description needs."""
    if len(data) > MAX_PART:
        raise UnsupportedError(f"export: the programs take {len(data):,} bytes, and the limit is {MAX_PART:,}")
    packed = zlib.compress(data)
    return Tensor("U8", (len(packed),), packed), {"size": len(data), "crc32": zlib.crc32(packed)}


def serialized(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Any]:
    """The pieces of the file. The tensors lie in the order given."""
    metadata = {"format": FORMAT, "version": str(VERSION), "model": json.dumps(description, separators=(",", ":"))}
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape, data) in {**tensors, "checksum": Tensor("U8", (_CRC,), bytes(_CRC))}.items():
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH + len(text)) % 64)
    if len(text) > MAX_HEADER or len(entries) - 1 > MAX_TENSORS:
        raise UnsupportedError(
            f"export: the model has {len(tensors):,} tensors and a header of {len(text):,} bytes; "
            f"the limits are {MAX_TENSORS:,} and {MAX_HEADER:,}"
        )
    header = len(text).to_bytes(_LENGTH, "little") + text
    return [header, *(tensor.data for tensor in tensors.values()), zlib.crc32(header).to_bytes(_CRC, "little")]


def seal_of(pieces: Sequence[Any]) -> tuple[int, int]:
    """Where a serialized file has its last checksum, and that checksum, which tells it from any other model's file."""
    return sum(map(len, pieces)) - _CRC, int.from_bytes(pieces[-1], "little")


def is_saved_model(file: BinaryIO) -> bool:
    """By its start, so a damaged one counts."""
    return file.read(_LENGTH + len(_START))[_LENGTH:] == _START


def check_writable(path: str, is_ours: Callable[[BinaryIO], bool] = is_saved_model) -> None:
    """Only an empty file, or one that export wrote, may be replaced. Any other may be the source, or its weights."""
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise MissingFileError(f"cannot write {path}: there is no folder {folder}")
    if os.path.exists(path or ".") and not os.path.isfile(path):  # a rename would replace even a device
        raise FileError(f"cannot write {path!r}: it is not a regular file")
    if not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size and not is_ours(file):
                raise ArgumentError(
                    f"export: {path} exists, and export did not write it; move it, or choose another path"
                )
    except FileNotFoundError:
        pass
    except OSError as error:
        raise FileError.of(error, "write", path) from None


def write_atomically(files: Mapping[str, Iterable[Any]]) -> None:
    """A reader finds the old file or the whole new one, even after a power cut. All are written before any is moved."""
    partials = {}
    try:
        for path, pieces in files.items():
            partials[path] = os.path.join(os.path.dirname(os.path.realpath(path)), f".{os.urandom(8).hex()}.partial")
            with open(partials[path], "xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    os.chmod(partials[path], stat.S_IMODE(os.stat(path).st_mode))
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            host.replace(partial, os.path.realpath(path))
    except OSError as error:
        raise FileError.of(error, "write", path) from None
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                os.unlink(partial)


class SavedFile:
    """An open file whose header is sound. The weights are checked as they are read, by the file's own code."""

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        """It takes over the descriptor, if the file is open already."""
        self.path = path
        with self.checked():
            self.descriptor = host.open_to_read(path) if descriptor is None else descriptor
        try:
            with self.checked():
                self._read_header()
        except BaseException:
            os.close(self.descriptor)
            raise

    def __enter__(self) -> "SavedFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def damaged(self, how: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {how}")

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """What goes wrong in the block is the file's fault."""
        try:
            yield
        except Error:
            raise
        except OSError as error:
            raise FileError.of(error, "read", self.path) from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, zlib.error) as e:
            raise self.damaged(f"its header makes no sense ({type(e).__name__}: {str(e)[:80]})") from None

    def _read_header(self) -> None:
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{self.path} is not a saved model: it is not a regular file")
        self.size, first = status.st_size, read_at(self.descriptor, 32, 0)
        if first[_LENGTH : _LENGTH + 1] != b"{":
            known = [why for magic, why in _LOOKALIKES.items() if first.startswith(magic)]
            why = f"it has only {self.size} bytes" if self.size <= _LENGTH else "it does not start as one does"
            raise FormatError(f"{self.path} is not a saved model: {known[0] if known else why}")
        length = int.from_bytes(first[:_LENGTH], "little")
        if length > MAX_HEADER:
            raise self.damaged(f"it claims a header of {length:,} bytes, and the limit is {MAX_HEADER:,}")
        self.start = _LENGTH + length
        if self.start > self.size:
            raise FormatError(f"{self.path} is cut short: it has {self.size:,} bytes, and its header needs more")
        header = read_at(self.descriptor, self.start, 0)
        self.tensors: dict[str, Any] = json.loads(header[_LENGTH:].decode())
        metadata = self.tensors.pop("__metadata__", {})
        if metadata.get("format") != FORMAT:
            raise FormatError(f"{self.path} is not a saved model: it is a safetensors file that export did not write")
        self.version = int(metadata["version"])
        if self.version > VERSION:
            raise FormatError(
                f"{self.path} is from a newer release of stridewise: it has format version "
                f"{self.version}, and this release reads up to {VERSION}. Upgrade stridewise"
            )
        if len(self.tensors) > MAX_TENSORS:
            raise self.damaged(f"it lists {len(self.tensors):,} tensors, and the limit is {MAX_TENSORS:,}")
        size = self.start + self.tensors["checksum"]["data_offsets"][1]
        if size > self.size:
            raise FormatError(f"{self.path} is cut short: it has {self.size:,} of its {size:,} bytes")
        if size < self.size:
            raise self.damaged(f"it has {self.size:,} bytes, and should have {size:,}")
        self.seal = zlib.crc32(header)  # it covers the code's checksum, and so those of the weights
        if self.seal != int.from_bytes(read_at(self.descriptor, _CRC, size - _CRC), "little"):
            raise self.damaged("its header does not match its checksum")
        self.description: dict[str, Any] = json.loads(metadata["model"])
        ports, programs = len(self.description["inputs"] + self.description["outputs"]), self.description["programs"]
        if ports > MAX_PORTS or len(programs) > MAX_PROGRAMS:
            raise self.damaged(f"it has more than {MAX_PORTS} inputs and outputs, or {MAX_PROGRAMS} programs")
        if len(self.description["batch_sizes"] or ()) > MAX_BATCH_SIZES:
            raise self.damaged(f"it has more than {MAX_BATCH_SIZES} batch sizes")

    def read_into(self, buffer: Any, offset: int) -> None:
        """From the tensors. The caller checks what it gets."""
        with self.checked():
            for first in range(0, len(buffer), MAX_PART):  # one read gives at most 2 GiB
                host.read_into(self.descriptor, buffer[first : first + MAX_PART], self.start + offset + first)

    def part(self, name: str) -> bytes:
        """A compressed tensor, checked and inflated."""
        with self.checked():
            (first, stop), entry = self.tensors[name]["data_offsets"], self.description["parts"][name]
            if not (0 < entry["size"] <= MAX_PART and 0 <= stop - first <= min(MAX_PART, self.size)):
                raise self.damaged(f"its {name} is larger than the limit of {MAX_PART:,} bytes")
            packed = read_at(self.descriptor, stop - first, self.start + first)
            if zlib.crc32(packed) != entry["crc32"]:
                raise self.damaged(f"its {name} does not match its checksum")
            return zlib.decompressobj().decompress(packed, entry["size"])
