"""`load`: a saved model as a function of NumPy arrays. This module must stay quick to import."""

import ctypes
import itertools
import mmap
import operator
import os
import sys
import weakref
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise import errors
from stridewise.saved.cores import default_threads
from stridewise.saved.format import MAX_RANK, STATUS_BITS, SavedFile, Status

Shape = tuple[int, ...]
_WORD = ctypes.c_int64
_AGAIN = int(Status.AGAIN)
_MOST_REMEMBERED = 256  # shapes of calls, with those of their outputs


class Port(NamedTuple):
    """An input or an output. It has a shape for each stored program, or one with a name for each open size."""

    name: str
    dtype: np.dtype
    shapes: tuple[tuple[Any, ...], ...]

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.shapes[0]


def _function(address: int, parameters: int) -> Any:
    """A C function of words. Calling it releases the GIL."""
    return ctypes.CFUNCTYPE(_WORD, *[_WORD] * parameters)(address)


def _c_address(name: str) -> int:
    for library in (None, "libm.so.6"):
        if function := getattr(ctypes.CDLL(library), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise errors.UnsupportedError(f"this system's C library has no {name!r}, which the saved model calls")


def _allocated(shape: Shape, dtype: np.dtype) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise errors.AllocationError(f"cannot allocate the model's output: {error}") from None


class _Code:
    """A file's machine code in executable memory, and the one model that it has started. Both go with this object."""

    def __init__(self, code: bytes, entry: Mapping[str, Any]) -> None:
        addresses = array("Q", map(_c_address, entry["imports"])).tobytes()
        size, libc = len(code), ctypes.CDLL(None)
        # Not an `mmap` object, which the interpreter would unmap as it exits, under the feet of our threads.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = _function(_c_address("mmap"), 6)(0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if start == -1:
            raise errors.AllocationError(f"cannot allocate {size:,} bytes for a saved model's code")
        self.handle = array("q", [0])

        def function(name: str, parameters: int) -> Any:
            return _function(start + entry["entries"][name], parameters) if name in entry["entries"] else None

        self.usable, self.start, destroy = function("usable", 0), function("start", 5), function("destroy", 1)
        self.run, self.shapes = function("run_timed", 6), function("shapes", 3)
        self.run_sized, self.seed = function("run_sized", 5), function("seed", 2)
        self.begin, self.proceed, self.end = function("begin", 5), function("proceed", 4), function("end", 2)
        weakref.finalize(self, _free, destroy, self.handle, libc, start, size).atexit = False
        ctypes.memmove(start, code, size)
        ctypes.memmove(start + size - len(addresses), addresses, len(addresses))
        if libc.mprotect(_WORD(start), _WORD(size), mmap.PROT_READ | mmap.PROT_EXEC):
            raise errors.UnsupportedError(
                "this process may not make memory executable (systemd's MemoryDenyWriteExecute, SELinux or a seccomp "
                "filter), so it cannot load a saved model. The C object that export writes needs no such right"
            )


def _free(destroy: Any, handle: "array[int]", libc: ctypes.CDLL, start: int, size: int) -> None:
    if handle[0]:
        destroy(handle[0])
    libc.munmap(_WORD(start), _WORD(size))


def _shown(description: Mapping[str, Any]) -> list[Any]:
    """The shapes that a user need know of."""
    return [description["open"]] if description.get("open") else description["programs"]


def ports_of(description: Mapping[str, Any], side: str) -> tuple[Port, ...]:
    """The "inputs" or the "outputs" of a file, whatever processor it is for."""
    ports = []
    for index, port in enumerate(description[side]):
        shapes = [tuple(program[side][index]) for program in _shown(description)]
        if sizes := description["batch_sizes"]:
            shapes = [(size, *shape) for shape in shapes for size in sizes]
        ports.append(Port(port["name"], np.dtype(port["dtype"]), tuple(shapes)))
    return tuple(ports)


def signatures(description: Mapping[str, Any], side: str) -> list[str]:
    """A line for each program."""
    batch = ["N"] * bool(description["batch_sizes"])
    return [
        ", ".join(
            f"{port['name']!r} {port['dtype']}[{', '.join(map(str, (*batch, *shape)))}]"
            for port, shape in zip(description[side], program[side], strict=True)
        )
        or "nothing"
        for program in _shown(description)
    ]


class Model:
    """Call it with arrays, by position or by name. Calls release the GIL, and may overlap.

    Attributes:
        inputs, outputs: A `Port` for each.
        batch_sizes: The pieces that any batch is served in, or None.
        metadata: What the source says about itself: an ONNX file's `metadata_props`.
        target: The instruction set in use.
        threads: The most that one call uses.
    """

    def __init__(self, path: str, threads: int, seal: int | None = None) -> None:
        self.path, self.threads = os.path.abspath(path), threads
        with SavedFile(path) as file, file.checked():
            if seal not in (None, file.seal):
                raise errors.FormatError(
                    f"{path} has been replaced since the model that was pickled was loaded from it, and a pickle holds "
                    "only the path"
                )
            self._seal, self._version = file.seal, file.version
            self._describe(file.description)
            self._code, index, self.target = _code_for_this_processor(file)
            arguments = os.dup(file.descriptor), file.start, index, threads, self._code.handle.buffer_info()[0]
            if status := self._code.start(*arguments):
                raise self._error(status, f"{path} is damaged: its weights do not match their checksums")

    def _describe(self, description: Mapping[str, Any]) -> None:
        self._description = description
        self.inputs, self.outputs = ports_of(description, "inputs"), ports_of(description, "outputs")
        self.batch_sizes: Shape | None = tuple(description["batch_sizes"] or ()) or None
        self.metadata: dict[str, str] = description.get("metadata", {})
        self._is_staged = description.get("staged", False)
        self._is_open = bool(description.get("open")) or self._is_staged
        self._dtypes = [port.dtype for port in self.inputs]
        self._programs: dict[Any, tuple[Any, ...]] = {
            tuple(map(tuple, program["inputs"])): (
                index,
                [(tuple(shape), port.dtype) for shape, port in zip(program["outputs"], self.outputs, strict=True)],
            )
            for index, program in enumerate([] if self._is_open else description["programs"])
        }

    def __repr__(self) -> str:
        return f"<stridewise model {self.path!r} on {self.target}: {self._takes()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the file for itself, if it is still the same."""
        return Model, (self.path, self.threads, self._seal)

    def __copy__(self) -> "Model":
        """Nothing in a model changes, so a copy shares its weights and its threads."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, _: object) -> "Model":
        return self.__copy__()

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """A new array for each output: the array itself if there is one, else a tuple."""
        outputs = self._run(self._in_order(inputs, named) if named or len(inputs) != len(self._dtypes) else inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def launch_seconds(self, inputs: Sequence[Any], launches: int) -> list[float]:
        """For `explain`: the time of each of the `launches` that serve these inputs."""
        times = np.zeros(1 + launches, np.int64)
        self._run(inputs, times.ctypes.data)
        spent = np.diff(np.maximum.accumulate(times)) if self._version == 1 else times[:-1]  # that gave the clock
        return (spent / 1e9).tolist()

    def seed(self, number: int) -> None:
        """Make the random numbers of the calls that follow depend on `number` alone. Until then they differ."""
        if self._code.seed:  # a file of version 1 draws none
            self._code.seed(self._code.handle[0], operator.index(number) % (1 << 63))

    def _run(self, given: Sequence[Any], times: int = 0) -> list[np.ndarray]:
        inputs = [
            x if type(x) is np.ndarray and x.dtype is dtype and x.flags.c_contiguous else self._converted(x, position)
            for position, (x, dtype) in enumerate(zip(given, self._dtypes, strict=True))
        ]
        shapes, batch = [x.shape for x in inputs], ()
        if self.batch_sizes:
            batch = shapes[0][:1]  # type: ignore[assignment]
            shapes = [shape[1:] if shape and shape[:1] == batch else None for shape in shapes]  # type: ignore[misc]
        program = self._programs.get(tuple(shapes))
        if program is None:
            program = self._program_for([x.shape for x in inputs])
        outputs = [_allocated(batch + shape, dtype) for shape, dtype in program[1]]
        addresses = array("Q", [x.ctypes.data for x in inputs + outputs])
        first, code = addresses.buffer_info()[0], self._code
        ports = first, first + 8 * len(inputs)
        if not self._is_open:
            status = code.run(code.handle[0], program[0], *batch or (1,), *ports, times)
        elif self._is_staged or times:
            status = self._run_in_turns(inputs, outputs, program[2], ports, times)
        else:
            status = code.run_sized(code.handle[0], program[2].buffer_info()[0], *ports, 0)
        if status:
            raise self._error(
                status,
                f"{self.path} has been overwritten since it was loaded, and a call that meets an infinity or a NaN "
                "has to read its weights again. Load it anew, and replace a file in use only by renaming another",
            )
        return outputs

    def _run_in_turns(
        self, inputs: list[np.ndarray], outputs: list[np.ndarray], sizes: "array[int]", ports: Shape, times: int
    ) -> int:
        """Python sees a signal between the turns of a loop. An output whose shape comes from data is replaced."""
        code, handle, call, found = self._code, self._code.handle[0], array("q", [0]), self._room_for_shapes()
        try:
            status = code.begin(handle, sizes.buffer_info()[0], *ports, call.buffer_info()[0]) or _AGAIN
            while status == _AGAIN:
                status = code.proceed(handle, call[0], found.buffer_info()[0], times)
            if status == Status.SHAPE:
                raise self._refusal([x.shape for x in inputs], found[0])
            for index, (held, shape) in enumerate(() if status else self._shapes_in(found)):
                if held >= 0:
                    outputs[index] = y = _allocated(shape, outputs[index].dtype)
                    ctypes.memmove(y.ctypes.data, _WORD.from_address(found[0] + 8 * held).value, y.nbytes)
            return int(status)
        finally:
            code.end(handle, call[0])

    def _room_for_shapes(self) -> "array[int]":
        return array("q", bytes(8 + 8 * (2 + MAX_RANK) * len(self.outputs)))

    def _shapes_in(self, found: "array[int]") -> list[tuple[int, Shape]]:
        """For each output, the buffer that holds it or -1, and its shape."""
        words = iter(found[1:])
        return [(next(words), tuple(itertools.islice(words, next(words)))) for _ in self.outputs]

    def _refusal(self, shapes: Sequence[Shape], rule: int) -> errors.ShapeError:
        got = ", ".join(str(list(shape)) for shape in shapes)
        pairs = (
            pair for x, shape in zip(self.inputs, shapes, strict=True) for pair in zip(x.shape, shape, strict=True)
        )
        named = ", ".join(dict.fromkeys(f"{name}={size}" for name, size in pairs if isinstance(name, str)))
        return errors.ShapeError(
            f"the model cannot take {got}{named and f' ({named})'}: it needs {ctypes.string_at(rule).decode()}. "
            f"It takes {self._takes()}"
        )

    def program_number(self, inputs: Sequence[Any]) -> int:
        """For `explain`: which program serves inputs of these shapes."""
        shapes = [tuple(x.shape) for x in inputs]
        key = tuple(shape[bool(self.batch_sizes) :] for shape in shapes)
        return int((self._programs.get(key) or self._program_for(shapes))[0])

    def _program_for(self, shapes: list[Shape]) -> tuple[Any, ...]:
        """Ask the file's own code. With its answer comes the array of the sizes that a run takes."""
        got = ", ".join(str(list(shape)) for shape in shapes)
        if not self._is_open or any(len(a) != len(port.shape) for a, port in zip(shapes, self.inputs, strict=True)):
            raise errors.ShapeError(f"the model has no program for {got}; it takes {self._takes()}")
        sizes, found = array("q", [*itertools.chain(*shapes), 0]), self._room_for_shapes()
        status = self._code.shapes(self._code.handle[0], sizes.buffer_info()[0], found.buffer_info()[0])
        if status:
            raise self._refusal(shapes, found[0]) if status == Status.SHAPE else self._error(status, self.path)
        known = [shape if held < 0 else (0,) for held, shape in self._shapes_in(found)]
        program = found[0], [(shape, y.dtype) for shape, y in zip(known, self.outputs, strict=True)], sizes
        if len(self._programs) >= _MOST_REMEMBERED:
            self._programs = {}
        self._programs[tuple(shapes)] = program
        return program

    def _takes(self) -> str:
        return "; or ".join(signatures(self._description, "inputs"))

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [port.name for port in self.inputs]
        rest = names[len(inputs) :]
        if len(inputs) > len(names):
            problem = f"got {len(inputs)} inputs"
        elif extra := [name for name in named if name not in rest]:
            problem = f"got {extra[0]!r} twice" if extra[0] in names else f"has no input {extra[0]!r}"
        elif missing := [name for name in rest if name not in named]:
            problem = f"got nothing for {', '.join(map(repr, missing))}"
        else:
            return [*inputs, *(named[name] for name in rest)]
        raise errors.ArgumentTypeError(f"the model {problem}; it takes {self._takes()}")

    def _converted(self, x: Any, position: int) -> np.ndarray:
        """A dense array of the same numbers. No dtype is changed, but for bfloat16, which NumPy lacks."""
        name, dtype, _ = self.inputs[position]
        if getattr(x, "requires_grad", False):
            x = x.detach()
        if hasattr(x, "resolve_neg"):  # torch may hold a sign apart from the numbers, and DLPack would lose it
            x = x.resolve_conj().resolve_neg()
        if self._description["inputs"][position].get("bfloat16") and str(getattr(x, "dtype", "")).endswith("bfloat16"):
            x = x.astype(dtype) if hasattr(x, "astype") else x.float()
        if not isinstance(x, np.ndarray | np.generic):
            if not hasattr(x, "__dlpack__"):
                raise errors.ArgumentTypeError(
                    f"input {name!r} must be a NumPy array or support DLPack, but is a {type(x).__name__}; "
                    f"the model takes {self._takes()}"
                )
            try:
                x = np.from_dlpack(x)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise errors.DTypeError(
                    f"NumPy cannot read input {name!r} ({error}); the model takes {self._takes()}, on the CPU"
                ) from None
        if x.dtype.newbyteorder("=") != dtype:
            raise errors.DTypeError(f"input {name!r} is {x.dtype}; the model takes {self._takes()}")
        return np.asarray(x, dtype, order="C")

    def _error(self, status: int, damage: str) -> errors.Error:
        number, status = divmod(status, 1 << STATUS_BITS)
        if status == Status.ASSERTION:
            return errors.CheckError(f"an assertion of the model fails: {self._description['assertions'][number]!r}")
        if status == Status.ZERO_DIVISOR:
            return errors.DivisionError("an integer is divided by zero")
        if status == Status.BAD_INDEX:
            return errors.IndexRangeError(
                "index out of range: an index of an embedding or a gather is outside its table"
            )
        if status == Status.NO_MEMORY:
            return errors.AllocationError(f"cannot allocate the weights or the workspace of {self.path}")
        if status == Status.UNREADABLE:
            return errors.FileError(f"cannot read the weights of {self.path}")
        return errors.FormatError(damage)


def _code_for_this_processor(file: SavedFile) -> tuple[_Code, int, str]:
    """With the number and the name of the target to use."""
    architectures = file.description["architectures"]
    stored = ", ".join(name for entry in architectures.values() for name in entry["targets"])
    here = os.uname().machine if sys.platform == "linux" and sys.maxsize > 2**32 else sys.platform
    if here not in architectures:
        raise errors.UnsupportedError(
            f"{file.path} has no target for this processor: it has {stored}, for {' and '.join(architectures)} Linux, "
            f"and this is {here}. Export it again with other targets"
        )
    entry = architectures[here]
    code = _Code(file.part(f"code.{here}"), entry)
    mask = code.usable()
    usable = [name for bit, name in enumerate(entry["targets"]) if mask >> bit & 1]
    if not usable:
        raise errors.UnsupportedError(
            f"{file.path} has no target for this processor, which lacks instructions that each of {stored} needs"
        )
    name = os.environ.get("STRIDEWISE_TARGET") or usable[-1]
    if name not in usable:
        raise errors.UnsupportedError(
            f"STRIDEWISE_TARGET is {name!r}, but {file.path} has {stored}, of which this processor runs "
            f"{', '.join(usable)}"
        )
    return code, entry["targets"].index(name), name


def thread_count(caller: str, threads: Any) -> int:
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise errors.ArgumentTypeError(f"{caller}: threads must be an integer or None, not {threads!r}")
    if not 1 <= threads <= 1024:
        raise errors.ArgumentError(f"{caller}: threads must be from 1 to 1024, but is {threads}")
    return operator.index(threads)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a file that `export` wrote. It holds machine code, so trust it as you would a shared library.

    `threads` is by default the number of physical cores that the affinity mask and the container's CPU quota allow.
    """
    if not isinstance(path, str | os.PathLike):
        raise errors.ArgumentTypeError(f"load: expected the path of a saved model, but got {type(path).__name__}")
    return Model(os.fsdecode(path), default_threads() if threads is None else thread_count("load", threads))
