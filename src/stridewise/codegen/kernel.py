"""The kernel under construction: arguments, memory, variables and control flow.

A Python loop unrolls; a `with` block emits a run-time loop or branch. Every kernel is the C function
`void kernel(int64_t *arguments, int64_t item, void *scratch)`, which does one item of a step's work.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from stridewise.codegen.arguments import Reader, Signature, Slot
from stridewise.codegen.dots import dot
from stridewise.codegen.values import ADDRESS, BOOL, F64, I32, I64, U8, Type, Value, literal, spelled

if TYPE_CHECKING:
    from stridewise.codegen.target import Target

Index = int | Value
Arguments = TypeVar("Arguments")
VOID = Type("void", "void", 0)


class Pointer:
    """The address of an element. `pointer + n` is n elements on."""

    __slots__ = ("address", "k", "type")

    def __init__(self, address: Value, element: Type) -> None:
        self.k, self.address, self.type = address.k, address, element

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        (step,) = self.k.unify(offset)
        moved = f"getelementptr [{self.type.size} x i8], {self.address}, {step}"
        return Pointer(self.k.emit(moved, ADDRESS), self.type)

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.address, element)

    def load(self, lanes: int = 1, stride: Index = 1) -> Value:
        """`lanes` elements, `stride` apart. Half types arrive as float32."""
        if lanes > 1 and not (isinstance(stride, int) and stride == 1):
            if isinstance(stride, int) and stride == 0:
                return self.broadcast(lanes)
            if isinstance(stride, int) and stride == 2:  # two vectors that overlap by one, to end with the last lane
                picks = (place + (place >= lanes) for place in range(0, 2 * lanes, 2))
                return self.load(lanes).shuffle(picks, (self + (lanes - 1)).load(lanes))
            return self.k.vector([(self + stride * lane).load() for lane in range(lanes)])
        stored = U8 if self.type is BOOL else self.type
        value = self.k.emit(f"load {spelled(stored.llvm, lanes)}, {self.address}, align 1", stored, lanes)
        return value.to(BOOL) if self.type is BOOL else value.widened()

    def broadcast(self, lanes: int) -> Value:
        return self.load().splat(lanes)

    def store(self, value: Value | float, stride: Index = 1, flush: bool = False) -> None:
        """Convert to the element type, as `Value.narrowed` does, then write the lanes `stride` apart."""
        if not isinstance(value, Value):
            value = self.k.constant(value, self.type.computed)
        value = value.narrowed(self.type, flush)
        if isinstance(stride, int) and stride == 1:
            self.k.statement(f"store {value}, {self.address}, align 1")
            return
        for lane in range(value.lanes):
            self.k.statement(f"store {value[lane]}, {(self + stride * lane).address}, align 1")

    def load_pointer(self, element: Type) -> Pointer:
        return Pointer(self.k.emit(f"load ptr, {self.address}, align 8", ADDRESS), element)

    def store_pointer(self, pointer: Pointer) -> None:
        self.k.statement(f"store {pointer.address}, {self.address}, align 8")

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in cache level 1, 2 or 3. Any address will do: a prefetch never faults."""
        self.k.call("llvm.prefetch.p0", VOID, self.address, *(self.k.constant(n, I32) for n in (0, 4 - level, 1)))

    def atomic_add(self, amount: Index) -> Value:
        """Add to an int64, and return what it held."""
        (step,) = self.k.unify(amount)
        return self.k.emit(f"atomicrmw add {self.address}, {step} acq_rel", I64)

    def atomic_load(self) -> Value:
        return self.k.emit(f"load atomic i64, {self.address} acquire, align 8", I64)


class Var:
    """A value that changes across loops and branches. It lives in a register."""

    def __init__(self, k: Kernel, initial: Value) -> None:
        self._like = initial
        self._slot = k.reserve(initial.llvm)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        return like.k.emit(f"load {like.llvm}, {self._slot}", like.type, like.lanes)

    @value.setter
    def value(self, new: Any) -> None:
        _, new = self._like.k.unify(self._like, new)
        self._like.k.statement(f"store {new}, {self._slot}")


class Kernel:
    """Collects one function."""

    def __init__(self, target: Target, signature: Signature) -> None:
        self.target = target
        self.item = Value(self, "%item", I64)
        self._signature = signature
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._count = 0
        self.tunings: set[str] = set()  # features of LLVM's that steer its choice of instructions

    def module(self, symbol: str) -> str:
        """The finished LLVM IR."""
        header = f"define void @{symbol}(ptr %arguments, i64 %item, ptr %scratch) #0 {{"
        settings = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        if self.target.machine.is_x86:  # Windows keeps nothing below the stack, and grows it a page at a time
            settings += ' noredzone "probe-stack"="inline-asm"'
        if self.tunings:  # a function's features replace the machine's
            names = sorted(self.target.machine.features | self.tunings)
            features = ",".join(name if name.startswith("-") else f"+{name}" for name in names)
            settings += f' "target-features"="{features}"'
        attributes = f"attributes #0 = {{ {settings} }}"
        # C functions are called through the GOT (nonlazybind too): the loader makes no PLT stubs.
        flags = ["!llvm.module.flags = !{!0}", '!0 = !{i32 7, !"RtLibUseGOT", i32 1}']
        function = [header, *self._entry, *self._body, "ret void", "}"]
        return "\n".join([*function, *self._declarations.values(), attributes, *flags])

    # Instructions

    def _fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, instruction: str, element: Type, lanes: int = 1) -> Value:
        name = self._fresh()
        self._body.append(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def reserve(self, llvm_type: str) -> Value:
        name = self._fresh()
        self._entry.append(f"{name} = alloca {llvm_type}, align 64")
        return Value(self, name, ADDRESS)

    def call(
        self, function: str | Pointer, result: Type, *arguments: Value, lanes: int = 1, convention: str = ""
    ) -> Value:
        """Call an LLVM intrinsic, a C function that the loader allows, or an address."""
        returned = f"{convention} {spelled(result.llvm, lanes)}".lstrip()
        if isinstance(function, str):
            types, binding = ", ".join(a.llvm for a in arguments), "" if "." in function else " nonlazybind"
            self._declarations[function] = f"declare {returned} @{function}({types}){binding}"
        callee = f"@{function}" if isinstance(function, str) else function.address.ref
        instruction = f"call {returned} {callee}({', '.join(map(str, arguments))})"
        if result is VOID:
            self.statement(instruction)
            return Value(self, "", VOID)
        return self.emit(instruction, result, lanes)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """An LLVM intrinsic whose operands and result share one type: sqrt, floor, fma, copysign, ..."""
        values = self.unify(*operands)
        first = values[0]
        suffix = first.type.suffix if first.lanes == 1 else f"v{first.lanes}{first.type.suffix}"
        return self.call(f"llvm.{name}.{suffix}", first.type, *values, lanes=first.lanes)

    # Arguments and memory

    @property
    def arguments(self) -> Pointer:
        return Pointer(Value(self, "%arguments", ADDRESS), I64)

    def read(self, kind: type[Arguments]) -> Arguments:
        """The launch's arguments, which are of this class. `codegen.arguments` says what each field gives."""
        assert isinstance(self._signature, kind), f"launched with {type(self._signature).__name__}, not {kind.__name__}"
        return cast(Arguments, Reader(self._signature, self._load))

    def _load(self, slot: Slot) -> Value | Pointer:
        word = self.arguments + slot.index
        return word.load_pointer(U8) if slot.kind is None else word.cast(F64 if slot.kind is float else I64).load()

    def scratch(self, element: Type) -> Pointer:
        """This thread's own memory, 64-byte aligned, of the size that the launch asked for."""
        return Pointer(Value(self, "%scratch", ADDRESS), element)

    def stack(self, element: Type, count: int) -> Pointer:
        """A small uninitialised array."""
        return Pointer(self.reserve(f"[{count * element.size} x i8]"), element)

    # Values

    def constant(self, number: float, element: Type, lanes: int = 1) -> Value:
        text = literal(number, element)
        return Value(self, text if lanes == 1 else f"splat ({element.llvm} {text})", element, lanes)

    def vector(self, elements: Sequence[Value]) -> Value:
        first, lanes = elements[0], len(elements)
        if lanes == 1:
            return first
        result = Value(self, "poison", first.type, lanes)
        for lane, element in enumerate(elements):
            result = self.emit(f"insertelement {result}, {element}, i32 {lane}", first.type, lanes)
        return result

    def join(self, vectors: Sequence[Value]) -> Value:
        """Vectors of one length, end to end."""
        lanes = vectors[0].lanes * len(vectors)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
        return vectors[0].shuffle(range(lanes))

    def interleave(self, vectors: Sequence[Value]) -> Value:
        """Vectors of one length: the first lane of each, then the second of each, and so on."""
        lanes = vectors[0].lanes
        return self.join(vectors).shuffle(part * lanes + lane for lane in range(lanes) for part in range(len(vectors)))

    def iota(self, element: Type, lanes: int) -> Value:
        return self.vector([self.constant(lane, element) for lane in range(lanes)])

    def unify(self, *operands: Any) -> list[Value]:
        """The operands as values of one type and length. Python numbers alone are int64."""
        element, lanes = None, 1
        for operand in operands:
            if isinstance(operand, Value):
                assert element in (None, operand.type), f"operands of types {element} and {operand.type}"
                element, lanes = operand.type, max(lanes, operand.lanes)
        return [o.splat(lanes) if isinstance(o, Value) else self.constant(o, element or I64, lanes) for o in operands]

    def var(self, initial: Any) -> Var:
        return Var(self, self.unify(initial)[0])

    def select(self, condition: Value | bool, a: Any, b: Any) -> Any:
        """a where the condition holds, else b; for numbers, values or pointers."""
        if not isinstance(condition, Value):
            return a if condition else b
        if isinstance(a, Pointer):
            return Pointer(self.select(condition, a.address, b.address), a.type)
        a, b = self.unify(a, b)
        lanes = max(a.lanes, condition.lanes)
        return self.emit(f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}", a.type, lanes)

    def min(self, a: Any, b: Any) -> Any:
        """The smaller; a if either is NaN."""
        return self.select(b < a, b, a)

    def max(self, a: Any, b: Any) -> Any:
        """The larger; a if either is NaN."""
        return self.select(b > a, b, a)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        x, y, z = self.unify(a, b, c)
        return self.intrinsic("fma", x, y, z) if x.type.is_float else x * y + z

    def unravel(self, index: Index, extents: Sequence[Index]) -> list[Any]:
        """Row-major coordinates of a flat index: one more than `extents`, which omits the outermost."""
        coordinates: list[Index] = []
        for extent in reversed(extents):
            if isinstance(extent, int) and extent == 1:
                coordinates.append(0)
                continue
            outer = index // extent
            coordinates.append(index - outer * extent)
            index = outer
        return [index, *reversed(coordinates)]

    def dot(self, total: Value, a: Value, b: Value, element: Type) -> Value:
        """total + the dot products of the small numbers packed in each int32 lane of a and b.

        `element` is a's: I8 or U8 for quadruples, I16 or BF16 for pairs. b's integers are signed. Integers sum exactly,
        in int32. bfloat16 sums in float32, and a processor's own instruction takes subnormal numbers for zero.
        """
        return dot(total, a, b, element)

    def pinned(self, vector: Value) -> Value:
        """The same vector, computed by now. LLVM would put its arithmetic off until its use, and spill the operands."""
        machine, size = self.target.machine, vector.lanes * vector.type.size
        wide = "avx512vl" in machine.features
        if size not in ((16, 32, 64) if wide else (16, 32) if machine.is_x86 else (16,)):
            return vector
        register = "v" if wide else "x" if machine.is_x86 else "w"
        return self.emit(f'call {vector.llvm} asm sideeffect "", "={register},0"({vector})', vector.type, vector.lanes)

    def pause(self) -> None:
        """A hint that this thread is spinning."""
        if self.target.machine.is_x86:
            self.call("llvm.x86.sse2.pause", VOID)
        else:
            self.call("llvm.aarch64.hint", VOID, self.constant(1, I32))

    # Control flow

    def _branch(self, condition: Value | bool, taken: str, otherwise: str, then_start: str) -> None:
        if isinstance(condition, Value):
            self.statement(f"br {condition}, label %{taken}, label %{otherwise}")
        else:
            self.statement(f"br label %{taken if condition else otherwise}")
        self.statement(f"{then_start}:")

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        body, end = self._fresh("then"), self._fresh("end")
        self._branch(condition, body, end, body)
        yield
        self._branch(True, end, end, end)

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """`when`, for code that seldom runs. LLVM would otherwise favour its loops with registers that others need."""
        body, end = self._fresh("rare"), self._fresh("end")
        weights = '!{!"branch_weights", i32 1, i32 2000000000}'
        self.statement(f"br {condition}, label %{body}, label %{end}, !prof {weights}")
        self.statement(f"{body}:")
        yield
        self._branch(True, end, end, end)

    @contextmanager
    def switch(self, index: Value) -> Iterator[Any]:
        """Within it, `with case(n):` emits what runs if the index is n."""
        end, labels, place = self._fresh("end"), list[str](), len(self._body)

        @contextmanager
        def case(number: int) -> Iterator[None]:
            labels.append(f"i64 {number}, label %{(name := self._fresh('case'))}")
            self.statement(f"{name}:")
            yield
            self.statement(f"br label %{end}")

        yield case
        self._body.insert(place, f"switch {index}, label %{end} [{' '.join(labels)}]")
        self.statement(f"{end}:")

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Any]:
        """Like `range`, for a positive step. A loop known to run once is not emitted, and yields a Python int."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and 0 < stop - start <= step:
            yield start
            return
        counter = self.var(start)
        body, end = self._fresh("loop"), self._fresh("end")
        self._branch(start < stop, body, end, body)
        index = counter.value
        yield index
        counter.value = following = index + step
        self._branch(following < stop, body, end, end)

    @contextmanager
    def forever(self) -> Iterator[Any]:
        """A loop that runs until the yielded function, `leave_if(condition)`, ends it."""
        body, end = self._fresh("loop"), self._fresh("end")

        def leave_if(condition: Value) -> None:
            rest = self._fresh("rest")
            self._branch(condition, end, rest, rest)

        self._branch(True, body, body, body)
        yield leave_if
        self._branch(True, body, body, end)
