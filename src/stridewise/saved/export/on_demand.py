"""Compiles an ONNX model for `load`: for a guess at its shapes, and again for each call that no program takes."""

import contextlib
import json
import os
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stridewise.codegen import host_target
from stridewise.errors import FileError, FormatError, ShapeError, UnsupportedError
from stridewise.ir.arrays import NUMPY
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType, Shape
from stridewise.layout.coverage import Coverage
from stridewise.onnx import OnnxModel
from stridewise.onnx.file import File
from stridewise.onnx.model import LONGEST_SETTING, Port
from stridewise.onnx.reading import Reading
from stridewise.onnx.tensors import DTYPES, check_not_pointer, type_name
from stridewise.onnx.walk import Unknown, Walk
from stridewise.planning.policy import Policy
from stridewise.planning.switches import Switches
from stridewise.saved import digests, format
from stridewise.saved.compiled import LOCATIONS, Kind, Source, model_store
from stridewise.saved.export.open_sizes import Inputs, Range
from stridewise.saved.export.writing import Program, Writer, port_of

MOST_CALLS = 16  # that a model has programs for, besides the guess; the oldest goes
_SMALL = 256  # bytes of a tensor that stays in the skeleton
_DATA_FIELDS = "raw_data float_data int32_data int64_data double_data uint64_data external_data data_location"
_QUIET_SECONDS = 1.0
Record = dict[str, Any]  # of a program: its "kind", and the "sizes" of the call that it is for, or None for the guess


def read(path: str, given: bytes | None, threads: int) -> tuple[Source, str]:
    """A model, and the digest of just the bytes that it was read from."""
    try:
        if given is None:
            check_not_pointer(Path(path))
        content = Path(path).read_bytes() if given is None else given
    except OSError as error:
        raise FileError.of(error, "read", path) from None
    file, own = File(Path(path), content), digests.of_bytes(content, threads)
    del content
    outside = [x.proto for x in file.tensors if x.proto.data_location == onnx.TensorProto.EXTERNAL]
    if outside and given is not None:
        raise FormatError(
            f"load: the model keeps the tensor {outside[0].name!r} in another file, which only its path can lead to"
        )
    file.data_files  # noqa: B018  (it raises for a location that is no path)
    locations = sorted({entry.value for x in outside for entry in x.external_data if entry.key == "location"})
    digest, tensors = digests.with_data(own, path, locations, threads), {}
    for number, stored in enumerate(file.tensors):
        with contextlib.suppress(UnsupportedError):  # the reader says so, if a node needs it
            if stored.array.nbytes > _SMALL or stored.data_file:
                tensors[number] = stored.array.dtype.name, stored.array.reshape(-1).view(np.uint8)
                for field in _DATA_FIELDS.split():
                    stored.proto.ClearField(field)
    if locations:
        if digest != digests.with_data(own, path, locations, threads):
            raise FileError(f"cannot read {path}: its external data changed meanwhile")
        model_store.put(own[:40] + LOCATIONS, json.dumps(locations).encode())
    return Source(file.proto.SerializeToString(), tensors), digest


def _declared(info: onnx.ValueInfoProto) -> list[Any]:
    """Its name, its type and its shape."""
    tensor = info.type.tensor_type
    sizes = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    ]
    return [info.name, type_name(tensor.elem_type), sizes if tensor.HasField("shape") else None]


def _named(name: str, shape: Sequence[Any] | None) -> list[Any] | None:
    """With a name for each open size, which messages can show."""
    sizes = (size if size is not None else f"{name}:{dim}" for dim, size in enumerate(shape or ()))
    return None if shape is None else [size if isinstance(size, int) else repr(str(size))[1:-1] for size in sizes]


def _may_be_setting(shape: Sequence[Any] | None) -> bool:
    return not shape or (len(shape) == 1 and not (isinstance(shape[0], int) and shape[0] > LONGEST_SETTING))


@contextlib.contextmanager
def _progress(path: str) -> Iterator[None]:
    """On a terminal, once it has taken a while."""
    done = threading.Event()

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
            bar.add_task(f"Compiling {os.path.basename(path)!r} for the cache", total=None)
            done.wait()

    watcher = threading.Thread(target=show, daemon=True)
    if is_watched := sys.stderr is not None and sys.stderr.isatty():
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if is_watched:
            watcher.join()


class Compiler:
    """Makes one file. `overridden` names the initializers that are to be inputs."""

    def __init__(
        self,
        path: str,
        source: Source,
        overridden: Sequence[str],
        key: str,
        threads: int,
        policy: Policy | None,
        switches: Switches,
    ) -> None:
        if (target := host_target()) is None:
            raise UnsupportedError("an ONNX model cannot be run here, for stridewise has no kernels for this platform")
        self._source, self._key, self.target = source, key, target.name
        self._file = file = File(Path(path), source.skeleton)
        arrays = []
        for number, (name, data) in source.tensors.items():
            stored, dtype = file.tensors[number], DType(name)
            stored.array = data.view(NUMPY[dtype]).reshape(stored.proto.dims)
            arrays.append((stored.array, dtype))
        for name in overridden:
            del file.main.stored[name]
        file.main.inputs = [info.name for info in file.graph.input if info.name not in file.main.stored]
        self._model = OnnxModel(file)
        self._writer = Writer([target.name], policy or Policy(), threads, switches)
        self._weights = self._writer.keep(arrays)

    def description(self) -> dict[str, Any]:
        """What is known without a program."""
        file, inputs, proto = self._file, self._model.inputs, self._file.proto
        outputs = [(y.name, DTYPES.get(y.type.tensor_type.elem_type, DType.float32)) for y in file.graph.output]
        declared: dict[str, Any] = {
            "inputs": [_declared(x) for x in file.graph.input if x.name not in file.main.stored],
            "outputs": list(map(_declared, file.graph.output)),
            "initializers": [
                _declared(x) for x in file.graph.input if x.name in file.main.stored and proto.ir_version > 3
            ],
            "producer_name": proto.producer_name,
            "graph_name": file.graph.name,
            "domain": proto.domain,
            "description": proto.doc_string,
            "graph_description": file.graph.doc_string,
            "version": proto.model_version if proto.HasField("model_version") else None,
        }
        shapes = {
            "inputs": [_named(x.name, x.shape) for x in inputs],
            "outputs": [_named(name, shape) for name, _, shape in declared["outputs"]],
        }
        return {
            "inputs": [port_of(x.name, x.dtype) for x in inputs],
            "outputs": [port_of(*y) for y in outputs],
            "batch_sizes": None,
            "open": {**shapes, "sizes": {}},
            "metadata": file.metadata,
            "onnx": {"key": self._key, "declared": json.loads(json.dumps(declared, default=_as_text))},
        }

    def guessed(self) -> list[Any] | None:
        """The pieces of a file; or None if it takes a call to show the ranks, the sizes or the settings."""
        ports = self._model.inputs
        with _progress(str(self._file.path)):
            try:
                if all(port.shape is not None for port in ports):
                    kind = Kind([len(port.shape or ()) for port in ports], False, [])
                    return self._pieces(self._programs(kind, [None]))
            except ShapeError:
                if all(isinstance(size, int) for port in ports for size in port.shape or ()):
                    raise
            except UnsupportedError:
                if not any(_may_be_setting(port.shape) for port in ports):
                    raise
        # It raises for whatever no shapes and no settings could mend.
        Walk(self._file, Reading()).outputs([Unknown(constant=_may_be_setting(port.shape)) for port in ports])
        return None

    def extended(self, records: Sequence[Record], arrays: Sequence[np.ndarray], is_loose: bool) -> list[Any]:
        """The pieces of a file with these programs, and with one for a call."""
        with _progress(str(self._file.path)):
            guesses, calls = ([x for x in records if (x["sizes"] is None) == is_guess] for is_guess in (True, False))
            new = {"kind": list(self._kind_of(arrays, is_loose)), "sizes": [size for x in arrays for size in x.shape]}
            wanted, programs = [*guesses, *calls[1 - MOST_CALLS :], new], []
            for kind in map(json.loads, dict.fromkeys(json.dumps(x["kind"]) for x in wanted)):
                programs += self._programs(Kind(*kind), [x["sizes"] for x in wanted if x["kind"] == kind])
            return self._pieces(programs)

    def _kind_of(self, arrays: Sequence[np.ndarray], is_loose: bool) -> Kind:
        """With only those inputs as settings that the reader cannot do without. It raises if the call is refused."""
        names, shapes = [port.name for port in self._model.inputs], [x.shape for x in arrays]
        values = dict(zip(names, arrays, strict=True))
        needed = Inputs(names, shapes).fixed().traced(lambda _: self._model.settings(shapes, values))
        settings = [[place, arrays[place].tobytes().hex()] for place, name in enumerate(names) if name in needed]
        return Kind(list(map(len, shapes)), is_loose, settings)

    def _inputs(self, kind: Kind, settings: Mapping[str, np.ndarray]) -> Inputs:
        def shape(port: Port, rank: int) -> Sequence[int | Range]:
            if port.name in settings:
                return settings[port.name].shape
            stated = [None] * rank if port.shape is None else port.shape
            return [x if isinstance(x, int) else Range(None if kind.is_loose else x) for x in stated]

        ports = self._model.inputs
        return Inputs([port.name for port in ports], list(map(shape, ports, kind.ranks)))

    def _programs(self, kind: Kind, calls: Sequence[Sequence[int] | None]) -> list[tuple[Record, Program]]:
        """Of one kind. The first call, or the guess, says which sizes are typical."""
        settings = {}
        for place, value in kind.settings:
            port = self._model.inputs[place]
            numbers = np.frombuffer(bytes.fromhex(value), port_of(port.name, port.dtype)["dtype"])
            settings[port.name] = numbers.astype(NUMPY[port.dtype]).reshape([len(numbers)] * kind.ranks[place])

        def trace(shapes: list[Shape]) -> Traced:
            return self._model.trace(shapes, settings)

        first = [] if calls[0] is None else [tuple(calls[0])]
        coverage: Coverage[Program] = self._inputs(kind, settings).coverage(first, trace, self._writer.program)
        found: list[tuple[Record, Program]] = []
        for sizes in calls:
            if sizes is not None:
                coverage.add(tuple(sizes))
            _, program = next(x for x in coverage.programs if sizes is None or not x[0].first_broken(sizes))
            if not any(program is other for _, other in found):
                found.append(({"kind": list(kind), "sizes": sizes}, program))
        return found

    def _pieces(self, programs: Sequence[tuple[Record, Program]]) -> list[Any]:
        own, read = self.description(), {weight for _, program in programs for weight in program.plans[0].weights}
        declared = [shape or [] for shape in own["open"]["inputs"]]
        description, tensors, _ = self._writer.linked([program for _, program in programs], declared)
        own["open"]["sizes"] = description["open"]["sizes"] if declared else {}
        own["onnx"]["programs"] = [record for record, _ in programs]
        own["onnx"]["tensors"] = [
            [number, dtype, weight.offset, len(data), zlib.crc32(data.data), weight not in read]
            for (number, (dtype, data)), weight in zip(self._source.tensors.items(), self._weights, strict=True)
        ]
        tensors["onnx"], description["parts"]["onnx"] = format.compressed(self._source.skeleton)
        return format.serialized(description | {"open": own["open"], "onnx": own["onnx"]}, tensors)


def _as_text(field: bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace")
