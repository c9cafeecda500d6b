"""A saved model as a function of NumPy arrays. This module must stay quick to import."""

import ctypes
import itertools
import json
import operator
import os
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise import errors
from stridewise.saved.code import Code
from stridewise.saved.format import MAX_RANK, STATUS_BITS, SavedFile, Status

Shape = tuple[int, ...]
_AGAIN = int(Status.AGAIN)
_MOST_REMEMBERED = 256  # shapes of calls, with those of their outputs
# Where a tuple has its items, and an array the address of its numbers. CPython's and NumPy's macros fix both.
_ITEMS, _DATA = tuple.__basicsize__, object.__basicsize__
_PROGRAM = 1  # among a plan's words, which are `embedded.records.Plan`


class Port(NamedTuple):
    """An input or an output. It has a shape for each stored program, or one with a name for each open size.

    The shape is None where an ONNX model does not state the rank.
    """

    name: str
    dtype: np.dtype
    shapes: tuple[tuple[Any, ...], ...]

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.shapes[0]


class Plan:
    """What the calls at one set of shapes need. It keeps its code alive."""

    __slots__ = ("address", "code", "found", "is_late", "outputs", "words")

    def __init__(self, code: Code, program: int, batch: int, shapes: Sequence[Shape]) -> None:
        self.code, self.words = code, array("q", [code.handle, program, batch, _DATA, *itertools.chain(*shapes), 0])
        self.address = self.words.buffer_info()[0]
        self.outputs: list[tuple[Shape, np.dtype]] = []
        self.found: array[int] | None = None  # if it has several sections, room for a call and for what that reports
        self.is_late = False  # does the shape of an output come from data?


class Refusal(NamedTuple):
    """Why a program does not take some shapes. Unless it is a rule, another might."""

    needs: str
    is_rule: bool


def _no_memory(error: Exception) -> errors.Error:
    return errors.AllocationError(f"cannot allocate the model's output: {error}")


def _shown(description: Mapping[str, Any]) -> list[Any]:
    """The shapes that a user need know of."""
    return [description["open"]] if description.get("open") else description["programs"]


def ports_of(description: Mapping[str, Any], side: str) -> tuple[Port, ...]:
    """The "inputs" or the "outputs" of a file, whatever processor it is for."""
    ports = []
    for index, port in enumerate(description[side]):
        listed = [program[side][index] for program in _shown(description)]
        shapes: list[Any] = [None if shape is None else tuple(shape) for shape in listed]
        if sizes := description["batch_sizes"]:
            shapes = [(size, *shape) for shape in shapes for size in sizes]
        ports.append(Port(port["name"], np.dtype(port["dtype"]), tuple(shapes)))
    return tuple(ports)


def signatures(description: Mapping[str, Any], side: str) -> list[str]:
    """A line for each program."""
    batch = ["N"] * bool(description["batch_sizes"])
    return [
        ", ".join(
            f"{port['name']!r} {port['dtype']}[{', '.join(map(str, ['...'] if shape is None else (*batch, *shape)))}]"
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
            self._code = self._started(file)
        self.target = self._code.target

    def _describe(self, description: Mapping[str, Any]) -> None:
        self._description = description
        self.inputs, self.outputs = ports_of(description, "inputs"), ports_of(description, "outputs")
        self.batch_sizes: Shape | None = tuple(description["batch_sizes"] or ()) or None
        self.metadata: dict[str, str] = description.get("metadata", {})
        self._dtypes, self._names = [port.dtype for port in self.inputs], [port.name for port in self.inputs]
        self._settings: Sequence[int] = ()  # the inputs whose values choose a program
        self._plans: dict[Any, Plan] = {}

    def _started(self, file: SavedFile) -> Code:
        code = Code(file, self.threads)
        if code.status:
            raise self._error(code.status, f"{file.path} is damaged: its weights do not match their checksums")
        return code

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

    def steps(self) -> list[list[dict[str, Any]]]:
        """For `explain`: the plans, by program and batch size."""
        with SavedFile(self.path) as file:
            if file.seal != self._seal:
                raise errors.FormatError(
                    f"{self.path} has been replaced since the model was loaded, so its steps are not known"
                )
            return json.loads(file.part("steps"))[self.target]

    def program_number(self, inputs: Sequence[Any]) -> int:
        """For `explain`: which program serves these inputs."""
        return self._plan_for([self._converted(x, place) for place, x in enumerate(inputs)]).words[_PROGRAM]

    def launch_seconds(self, inputs: Sequence[Any], launches: int) -> list[float]:
        """For `explain`: the time of each of the `launches` that serve these inputs."""
        times = np.zeros(1 + launches, np.int64)
        self._run(inputs, times.ctypes.data)
        spent = np.diff(np.maximum.accumulate(times)) if self._version == 1 else times[:-1]  # that gave the clock
        return (spent / 1e9).tolist()

    def seed(self, number: int) -> None:
        """Make the random numbers of the calls that follow depend on `number` alone. Until then they differ."""
        if self._code.seed:  # a file of version 1 draws none
            self._code.seed(self._code.handle, operator.index(number) % (1 << 63))

    def _run(self, given: Sequence[Any], times: int = 0) -> list[np.ndarray]:
        """`given` has an array for each input. A tiny model's call is mostly this, so it calls as little as it can."""
        arrays: list[np.ndarray] = []
        key: list[Any] = []
        for x, dtype in zip(given, self._dtypes):  # noqa: B905
            if type(x) is not np.ndarray or x.dtype is not dtype or not x.flags.c_contiguous:
                x = self._converted(x, len(arrays))
            arrays.append(x)
            key.append(x.shape)
        for place in self._settings:
            key += place, arrays[place].tobytes()
        plan, outputs = self._plans.get(tuple(key)) or self._plan_for(arrays), []
        try:
            for shape, dtype in plan.outputs:
                outputs.append(np.empty(shape, dtype))
        except (MemoryError, ValueError) as error:
            raise _no_memory(error) from None
        ports = (*arrays, *outputs)
        if plan.found:
            status = self._run_in_turns(plan, plan.found[:], ports, outputs, times)
        elif call := plan.code.call:
            status = call(plan.address, id(ports) + _ITEMS, 0, times)
        else:  # a file of version 1
            addresses = array("Q", [x.ctypes.data for x in ports])
            first = addresses.buffer_info()[0]
            status = plan.code.run(*plan.words[:3], first, first + 8 * len(arrays), times)
        if status:
            raise self._error(
                status,
                f"{self.path} has been overwritten since it was loaded, and a call that meets an infinity or a NaN "
                "has to read its weights again. Load it anew, and replace a file in use only by renaming another",
            )
        return outputs

    def _run_in_turns(
        self, plan: Plan, found: "array[int]", ports: tuple[np.ndarray, ...], outputs: list[np.ndarray], times: int
    ) -> int:
        """Python sees a signal between the turns of a loop. An output whose shape comes from data is replaced."""
        code, address = plan.code, found.buffer_info()[0]
        try:
            status: int = code.call(plan.address, id(ports) + _ITEMS, address, times)
            while status == _AGAIN:
                status = code.proceed(code.handle, found[0], address + 8, times)
            if status and status == Status.SHAPE:
                raise self._refusal(ports[: len(self.inputs)], ctypes.string_at(found[1]).decode())
            if plan.is_late and not status:
                for index, (held, shape) in enumerate(self._shapes_in(found)):
                    if held >= 0:
                        outputs[index] = y = np.empty(shape, outputs[index].dtype)
                        ctypes.memmove(y.ctypes.data, ctypes.c_int64.from_address(found[1] + 8 * held).value, y.nbytes)
            return status
        except MemoryError as error:
            raise _no_memory(error) from None
        finally:
            code.end(code.handle, found[0])

    def _shapes_in(self, found: "array[int]") -> list[tuple[int, Shape]]:
        """For each output, the buffer that holds it or -1, and its shape."""
        words = iter(found[2:])
        return [(next(words), tuple(itertools.islice(words, next(words)))) for _ in self.outputs]

    def _refusal(self, arrays: Sequence[np.ndarray], needs: str) -> errors.ShapeError:
        got = ", ".join(str(list(x.shape)) for x in arrays)
        pairs = (
            pair
            for port, x in zip(self.inputs, arrays, strict=True)
            for pair in zip(port.shape or (), x.shape)  # noqa: B905
        )
        named = ", ".join(dict.fromkeys(f"{name}={size}" for name, size in pairs if isinstance(name, str)))
        return errors.ShapeError(
            f"the model cannot take {got}{named and f' ({named})'}: it needs {needs}. It takes {self._takes()}"
        )

    def _no_program(self, arrays: Sequence[np.ndarray]) -> errors.ShapeError:
        got = ", ".join(str(list(x.shape)) for x in arrays)
        return errors.ShapeError(f"the model has no program for {got}; it takes {self._takes()}")

    def _plan_for(self, arrays: Sequence[np.ndarray]) -> Plan:
        shapes = [x.shape for x in arrays]
        if not (self._description.get("open") or self._description.get("staged")):
            return self._remembered(self._listed(arrays), shapes)
        if any(len(shape) != len(port.shape) for shape, port in zip(shapes, self.inputs, strict=True)):
            raise self._no_program(arrays)
        if isinstance(plan := self._fitted(self._code, -1, shapes, self._description["staged"]), Refusal):
            raise self._refusal(arrays, plan.needs)
        return self._remembered(plan, shapes)

    def _remembered(self, plan: Plan, key: Sequence[Any]) -> Plan:
        if len(self._plans) >= _MOST_REMEMBERED:
            self._plans = {}
        self._plans[tuple(key)] = plan
        return plan

    def _listed(self, arrays: Sequence[np.ndarray]) -> Plan:
        """Among programs of fixed shapes."""
        shapes = [x.shape for x in arrays]
        batch = shapes[0][:1] if self.batch_sizes else ()
        for index, program in enumerate(self._description["programs"]):
            if shapes == [(*batch, *shape) for shape in program["inputs"]] and bool(batch) == bool(self.batch_sizes):
                plan = Plan(self._code, index, batch[0] if batch else 1, shapes)
                plan.outputs = [((*batch, *s), y.dtype) for s, y in zip(program["outputs"], self.outputs, strict=True)]
                return plan
        raise self._no_program(arrays)

    def _fitted(self, code: Code, program: int, shapes: Sequence[Shape], is_staged: bool) -> Plan | Refusal:
        """Ask the file's own code about one program, or with -1 about all. The ranks must be right."""
        plan, found = Plan(code, program, 1, shapes), array("q", bytes(16 + 8 * (2 + MAX_RANK) * len(self.outputs)))
        is_rule, status = divmod(code.fit(plan.address, found.buffer_info()[0] + 8), 1 << STATUS_BITS)
        if status == Status.SHAPE:
            return Refusal(ctypes.string_at(found[1]).decode(), bool(is_rule))
        if status:
            raise self._error(status, self.path)
        for (held, shape), y in zip(self._shapes_in(found), self.outputs, strict=True):
            plan.outputs.append((shape if held < 0 else (0,), y.dtype))
            plan.is_late |= held >= 0
        plan.words[_PROGRAM], plan.found = found[1], found if is_staged else None
        return plan

    def _takes(self) -> str:
        return "; or ".join(signatures(self._description, "inputs"))

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = self._names
        rest = names[len(inputs) :]
        if len(inputs) + len(named) == len(names):
            try:
                return [*inputs, *map(named.__getitem__, rest)]
            except KeyError:
                pass
        if len(inputs) > len(names):
            problem = f"got {len(inputs)} inputs"
        elif extra := [name for name in named if name not in rest]:
            problem = f"got {extra[0]!r} twice" if extra[0] in names else f"has no input {extra[0]!r}"
        else:
            problem = f"got nothing for {', '.join(repr(name) for name in rest if name not in named)}"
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


def thread_count(caller: str, threads: Any) -> int:
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise errors.ArgumentTypeError(f"{caller}: threads must be an integer or None, not {threads!r}")
    if not 1 <= threads <= 1024:
        raise errors.ArgumentError(f"{caller}: threads must be from 1 to 1024, but is {threads}")
    return operator.index(threads)
