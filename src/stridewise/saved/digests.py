"""Names for contents: of an ONNX model with its external data, and of all else that its compiled form follows from."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from stridewise import __version__
from stridewise.errors import FileError
from stridewise.system import host, read_at, require

if TYPE_CHECKING:
    from stridewise.planning.policy import Policy

_BLOCK = 1 << 20  # bytes that are hashed together; they stay in the cache between reading and hashing


def of_parts(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _of_blocks(size: int, read: Callable[[int], Any], threads: int) -> str:
    """Hashing releases the GIL, so the threads take turns at the blocks."""
    starts, digests, failures = iter(range(0, size, _BLOCK)), {}, []

    def work() -> None:
        try:
            for start in starts:
                digests[start] = hashlib.sha256(read(start)).digest()
        except Exception as error:
            failures.append(error)

    helpers = [threading.Thread(target=work) for _ in range(1, min(threads, size // (4 * _BLOCK)))]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return hashlib.sha256(b"".join(digests[start] for start in sorted(digests))).hexdigest()


def of_bytes(content: bytes, threads: int) -> str:
    return _of_blocks(len(content), lambda start: memoryview(content)[start : start + _BLOCK], threads)


def of_file(path: str, threads: int) -> str:
    """As `of_bytes`. Every byte is read: a file's size and time can stay the same while it changes."""
    try:
        with open(path, "rb") as file:
            descriptor = file.fileno()
            return _of_blocks(os.fstat(descriptor).st_size, lambda start: read_at(descriptor, _BLOCK, start), threads)
    except OSError as error:
        raise FileError.of(error, "read", path) from None


def with_data(digest: str, path: str, locations: Iterable[str], threads: int) -> str:
    """External data lies beside the model, or beside what the model is a link to."""
    folders = os.path.realpath(os.path.dirname(path)), os.path.dirname(os.path.realpath(path))
    found = []
    for location in locations:
        places = (os.path.realpath(os.path.join(folder, location)) for folder in folders)
        place = next(filter(os.path.isfile, places), "")
        is_within = any(place.startswith(os.path.join(folder, "")) for folder in folders)
        found.append(of_file(place, threads) if is_within else None)
    return of_parts(digest, *found) if found else digest


@functools.cache
def _of_stridewise() -> str:
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        has_source = any(name.endswith(".py") for name in names)
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith(".py" if has_source else ".pyc")):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


def of_circumstances(threads: int, policy: "Policy | None") -> str:
    options = policy.as_options() if policy else {}
    if "errata" in options:
        options["errata"] = of_file(os.fspath(options["errata"]), 1)
    target = os.environ.get("STRIDEWISE_TARGET", ""), require("load"), host.instruction_sets()
    return of_parts(__version__, _of_stridewise(), target, threads, options)
