"""A folder of checksummed files that is only ever a cache: any fault costs time and one warning, never a result."""

import contextlib
import hashlib
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from stridewise.errors import StridewiseWarning
from stridewise.system import host, read_file

_MAGIC = b"stridewise blob 1\n"
_ABANDONED_SECONDS = 3600
_warned: set[Path] = set()


def cache_dir() -> Path:
    """`STRIDEWISE_CACHE_DIR`, or else the user's cache folder."""
    chosen = os.environ.get("STRIDEWISE_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("stridewise", appauthor=False)


class BlobStore:
    """Bytes by key, in a subfolder of `cache_dir()`. Writes are atomic, so many processes may share it.

    A file is a magic line, the SHA-256 of key and content, and the content. Past `max_bytes`, the files used
    least recently go.
    """

    def __init__(self, subfolder: str, max_bytes: int) -> None:
        self.subfolder, self.max_bytes = subfolder, max_bytes
        self._unchecked_bytes = max_bytes  # so that a process's first write trims the folder

    @property
    def folder(self) -> Path:
        return cache_dir() / self.subfolder

    def warn(self, problem: str) -> None:
        """Report a fault, once per cache folder."""
        if cache_dir() not in _warned:
            _warned.add(cache_dir())
            message = f"the cache in {cache_dir()} {problem}; results are unaffected, but start-up may be slower"
            warnings.warn(message, StridewiseWarning, stacklevel=2)

    def get(self, key: str) -> bytes | None:
        path = self.folder / key
        try:
            stored = read_file(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self.warn(f"cannot be read ({error.strerror})")
            return None
        content = stored[len(_MAGIC) + hashlib.sha256().digest_size :]
        if stored != _sealed(key, content):
            self.warn(f"has a damaged file, {self.subfolder}/{key}")
            return None
        self.touch(key)
        return content

    def touch(self, key: str) -> None:
        with contextlib.suppress(OSError):  # a read-only cache still hits
            os.utime(self.folder / key)

    def put(self, key: str, content: bytes) -> bool:
        """Store the content, and say whether that worked."""
        if (descriptor := self.place(key, [_sealed(key, content)])) is not None:
            os.close(descriptor)
        return descriptor is not None

    def place(self, key: str, pieces: Iterable[Any]) -> int | None:
        """Store a file that has checksums of its own. The descriptor reads it, whatever other processes do next."""
        partial, descriptor = self.folder / f".{os.urandom(16).hex()}.partial", None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("xb") as file:
                file.writelines(pieces)
                self._unchecked_bytes += file.tell()
            descriptor = host.open_to_read(partial)
            host.replace(partial, self.folder / key)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            self.warn(f"cannot be written ({error.strerror})")
            return None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        if self._unchecked_bytes > self.max_bytes // 16:
            self._trim(key)
        return descriptor

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        with contextlib.suppress(OSError):
            for path in list(self.folder.iterdir()):
                with contextlib.suppress(OSError):  # another process may have removed it
                    yield path, path.stat()

    def sizes(self) -> dict[str, int]:
        """The bytes on disk of every key."""
        return {path.name: status.st_size for path, status in self._files() if path.suffix != ".partial"}

    def clear(self) -> None:
        for path, _ in self._files():
            with contextlib.suppress(FileNotFoundError):
                host.remove(path)

    def _trim(self, newest: str) -> None:
        self._unchecked_bytes = total = 0
        for path, status in sorted(self._files(), key=lambda file: -file[1].st_mtime):
            if path.suffix == ".partial":
                unwanted = time.time() - status.st_mtime > _ABANDONED_SECONDS
            else:
                total += status.st_size
                unwanted = total > self.max_bytes and path.name != newest
            if unwanted:
                with contextlib.suppress(OSError):
                    host.remove(path)


def _sealed(key: str, content: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + content).digest() + content
