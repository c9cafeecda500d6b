"""The plan cache: the tuner's records, in a bounded LRU in memory over a bounded folder on disk."""

import collections
import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from stridewise.codegen import BlobStore
from stridewise.engines import Problem
from stridewise.errors import ArgumentError, FormatError
from stridewise.planning import documents, hardware
from stridewise.planning.record import Key, Record

FORMAT_VERSION = 1
MAX_IN_MEMORY = 10_000
_SETTLED_NS = 2 * 10**9  # two changes to a folder within its clock's resolution leave one timestamp

store = BlobStore("plans", max_bytes=64 << 20)


class PlanCache:
    """The records of one cache folder. What is on disk is known from a listing, so a miss reads nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unsaved = 0  # records that could not be written
        self._memory: collections.OrderedDict[str, Record] = collections.OrderedDict()
        self._names: frozenset[str] = frozenset()
        self._tasks: frozenset[str] = frozenset()
        self._listed: int | None = None  # the folder's timestamp, if the listing can be trusted while that stands

    def refresh(self) -> None:
        """Notice what other processes have stored."""
        names: list[str] = []
        try:
            changed = self.folder.stat().st_mtime_ns
            if changed == self._listed:
                return
            names = os.listdir(self.folder)
            self._listed = changed if time.time_ns() - changed > _SETTLED_NS else None
        except (FileNotFoundError, NotADirectoryError):
            self._listed = None
        except OSError as error:
            store.warn(f"cannot be read ({error.strerror})")
        self._names, self._tasks = frozenset(names), frozenset(name.partition("-")[0] for name in names)

    def get(self, problem: Problem) -> Record | None:
        if not self._memory and not self._names:
            return None
        key = Key.of(problem)
        record = self._find(key.name)
        if record is None and (former := hardware.former(key.hardware)) != key.hardware:
            record = self._find(replace(key, hardware=former).name)
        return record

    def _find(self, name: str) -> Record | None:
        record = self._memory.get(name)
        if record is None and name in self._names:
            record = _read(name)
        if record is not None:
            self._remember(record)
        return record

    def has_foreign(self, problem: Problem) -> bool:
        """Whether the problem has been tuned, but only on other hardware."""
        return bool(self._tasks) and (key := Key.of(problem)).task in self._tasks and key.name not in self._names

    def put(self, record: Record) -> bool:
        """Keep the record, and say whether it also reached the disk."""
        self._remember(record)
        saved = store.put(record.key.name, json.dumps({"version": FORMAT_VERSION, **record.to_json()}).encode())
        self.unsaved += not saved
        return saved

    def _remember(self, record: Record) -> None:
        with contextlib.suppress(KeyError):  # another thread may evict at any moment
            self._memory[record.key.name] = record
            self._memory.move_to_end(record.key.name)
            if len(self._memory) > MAX_IN_MEMORY:
                self._memory.popitem(last=False)


def _read(name: str) -> Record | None:
    content = store.get(name)
    if content is None:
        return None
    try:
        document = documents.parse(content, f"{store.subfolder}/{name}")
        document.expect_version(FORMAT_VERSION)
        return Record.from_json(document)
    except FormatError as error:
        store.warn(f"has a file that cannot be used ({error})")
        return None


_current: PlanCache | None = None


def current() -> PlanCache:
    """The cache in `cache_dir()`, up to date."""
    global _current
    cache, folder = _current, store.folder
    if cache is None or cache.folder != folder:
        _current = cache = PlanCache(folder)
    cache.refresh()
    return cache


def forget() -> None:
    """Drop what is held in memory."""
    global _current
    _current = None


def records() -> list[Record]:
    """Everything on disk that can be read, for any hardware."""
    found = filter(None, map(_read, store.sizes()))
    return sorted(found, key=lambda record: (record.key.hardware, record.key.threads, record.summary, record.key.name))


def write_export(chosen: Iterable[Record], path: Path) -> None:
    """An export names engines and knobs. It can only reorder what this installation's own engines offer."""
    text = json.dumps({"version": FORMAT_VERSION, "choices": [record.to_json() for record in chosen]}, indent=1) + "\n"
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, which a rename would replace
            path.write_text(text)
        else:
            partial.write_text(text)
            partial.replace(path)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def read_export(path: Path) -> list[Record]:
    source = f"plan export {path}"
    document = documents.parse(documents.read_bytes(path, source), source)
    document.expect_version(FORMAT_VERSION)
    return list(map(Record.from_json, document.objects("choices")))
