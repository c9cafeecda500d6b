"""Element types, and values with Python's operators."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stridewise.codegen.kernel import Kernel


@dataclass(frozen=True, eq=False)
class Type:
    """An element type. Half types and bool exist only in memory: a load widens them and a store narrows them."""

    name: str
    llvm: str
    size: int
    is_float: bool = False
    is_signed: bool = True

    def __repr__(self) -> str:
        return self.name

    @property
    def computed(self) -> Type:
        """The type of a value loaded from memory of this type."""
        return F32 if self in (F16, BF16) else self

    @property
    def suffix(self) -> str:
        return f"f{8 * self.size}" if self.is_float else self.llvm


F64 = Type("f64", "double", 8, is_float=True)
F32 = Type("f32", "float", 4, is_float=True)
F16 = Type("f16", "half", 2, is_float=True)
BF16 = Type("bf16", "i16", 2, is_float=True)
BFLOAT = Type("bfloat", "bfloat", 2, is_float=True)  # LLVM's own, only to pass BF16 to and from instructions
I64 = Type("i64", "i64", 8)
I32 = Type("i32", "i32", 4)
I16 = Type("i16", "i16", 2)
I8 = Type("i8", "i8", 1)
U8 = Type("u8", "i8", 1, is_signed=False)
BOOL = Type("bool", "i1", 1, is_signed=False)
ADDRESS = Type("address", "ptr", 8)


def spelled(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: float, element: Type) -> str:
    if not element.is_float:
        bits = 1 if element is BOOL else 8 * element.size
        return str((int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
    if element is F32 and abs(number) < 2.0**-126:  # NumPy would give 0 while denormal numbers are flushed
        number = math.copysign(round(number * 2.0**149) * 2.0**-149, number)
    elif element is F32:
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return "0x" + struct.pack(">d", number).hex()


class Value:
    """A scalar (one lane) or a vector of any length. Python numbers and scalars broadcast against vectors.

    `//`, `%` and `>>` treat integers as unsigned. Comparisons give BOOL values; equality is `eq` and `ne`.
    """

    __slots__ = ("k", "lanes", "ref", "type")

    def __init__(self, k: Kernel, ref: str, element: Type, lanes: int = 1) -> None:
        self.k, self.ref, self.type, self.lanes = k, ref, element, lanes

    @property
    def llvm(self) -> str:
        return spelled(self.type.llvm, self.lanes)

    def __str__(self) -> str:
        return f"{self.llvm} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while the kernel is written; use Kernel.when or Kernel.select")

    def _binary(self, on_float: str, on_int: str, other: Any, swap: bool = False, result: Type | None = None) -> Value:
        a, b = self.k.unify(self, other)
        if swap:
            a, b = b, a
        return self.k.emit(f"{on_float if a.type.is_float else on_int} {a}, {b.ref}", result or a.type, a.lanes)

    def _is(self, other: Any, number: int) -> bool:
        return type(other) is int and other == number and not self.type.is_float

    def __add__(self, other: Any) -> Value:
        return self if self._is(other, 0) else self._binary("fadd", "add", other)

    def __sub__(self, other: Any) -> Value:
        return self if self._is(other, 0) else self._binary("fsub", "sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self._binary("fsub", "sub", other, swap=True)

    def __mul__(self, other: Any) -> Value:
        return self if self._is(other, 1) else self._binary("fmul", "mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self._binary("fdiv", "sdiv", other)

    def __rtruediv__(self, other: Any) -> Value:
        return self._binary("fdiv", "sdiv", other, swap=True)

    def __floordiv__(self, other: Any) -> Value:
        return self if self._is(other, 1) else self._binary("", "udiv", other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self._binary("", "udiv", other, swap=True)

    def __mod__(self, other: Any) -> Value:
        return self._binary("", "urem", other)

    def __rmod__(self, other: Any) -> Value:
        return self._binary("", "urem", other, swap=True)

    def __and__(self, other: Any) -> Value:
        return self._binary("", "and", other)

    def __or__(self, other: Any) -> Value:
        return self._binary("", "or", other)

    def __xor__(self, other: Any) -> Value:
        return self._binary("", "xor", other)

    def __lshift__(self, other: Any) -> Value:
        return self._binary("", "shl", other)

    def __rshift__(self, other: Any) -> Value:
        return self._binary("", "lshr", other)

    def signed_shift(self, bits: int) -> Value:
        """`>>` that keeps the sign."""
        return self._binary("", "ashr", bits)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __neg__(self) -> Value:
        return self.k.emit(f"fneg {self}", self.type, self.lanes) if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.k.intrinsic("fabs", self) if self.type.is_float else self.k.select(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self ^ -1

    def _compare(self, relation: str, other: Any) -> Value:
        sign = "s" if self.type.is_signed else "u"
        return self._binary(f"fcmp o{relation}", f"icmp {sign}{relation}", other, result=BOOL)

    def __lt__(self, other: Any) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Any) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Any) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Any) -> Value:
        return self._compare("ge", other)

    def eq(self, other: Any) -> Value:
        return self._binary("fcmp oeq", "icmp eq", other, result=BOOL)

    def ne(self, other: Any) -> Value:
        return self._binary("fcmp une", "icmp ne", other, result=BOOL)

    def within(self, stop: Any) -> Value:
        """0 <= self < stop, in one comparison."""
        return self._binary("", "icmp ult", stop, result=BOOL)

    def is_nan(self) -> Value:
        return self.ne(self)

    def convert(self, instruction: str, element: Type, lanes: int | None = None) -> Value:
        lanes = lanes or self.lanes
        return self.k.emit(f"{instruction} {self} to {spelled(element.llvm, lanes)}", element, lanes)

    def bitcast(self, element: Type) -> Value:
        """The same bits as another type; the number of lanes follows from the sizes."""
        return self.convert("bitcast", element, self.lanes * self.type.size // element.size)

    def to(self, element: Type) -> Value:
        """The same number as another type. For a half type, that is a float32 rounded to its precision."""
        source = self.type
        if element is source:
            return self
        if element is BOOL:
            return self.ne(0)
        if element in (F16, BF16):
            return self.narrowed(element).widened()
        if element.is_float and source.is_float:
            return self.convert("fpext" if element.size > source.size else "fptrunc", element)
        if element.is_float:
            if source is BOOL:
                return self.k.select(self, self.k.constant(1, element), 0)
            return self.convert("sitofp" if source.is_signed else "uitofp", element)
        if source.is_float:
            return self.convert("fptosi", element) if element.size >= 4 else self.to(I32).to(element)
        if source is BOOL or element.size > source.size:
            return self.convert("sext" if source.is_signed else "zext", element)
        return self.convert("trunc" if element.size < source.size else "bitcast", element)

    def narrowed(self, element: Type, flush: bool = False) -> Value:
        """The bits that memory of this type holds, rounded to nearest even. `flush` lets a subnormal become zero."""
        if element is F16:
            return self.to(F32).convert("fptrunc", F16)
        if element is BF16:
            single, features = self.to(F32), self.k.target.machine.features
            if self.lanes in (4, 8, 16, 32, 64) and ("bf16" in features or (flush and "avx512bf16" in features)):
                return single.convert("fptrunc", BFLOAT).bitcast(BF16)
            bits = single.bitcast(I32)
            rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
            return self.k.select(single.is_nan(), 0x7FC0, rounded).convert("trunc", BF16)
        return self.to(BOOL).to(U8) if element is BOOL else self.to(element)

    def widened(self) -> Value:
        if self.type is BF16:
            return (self.convert("zext", I32) << 16).bitcast(F32)
        return self.convert("fpext", F32) if self.type is F16 else self

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "only a scalar broadcasts"
        vector = spelled(self.type.llvm, lanes)
        first = self.k.emit(f"insertelement {vector} poison, {self}, i32 0", self.type, lanes)
        return self.k.emit(f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", self.type, lanes)

    def __getitem__(self, lane: int) -> Value:
        return self if self.lanes == 1 else self.k.emit(f"extractelement {self}, i32 {lane}", self.type)

    def shuffle(self, lanes: Any, other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        picks = list(lanes)
        if picks == list(range(self.lanes)):
            return self
        if self.lanes == 1 or len(picks) == 1:
            both = (self, self if other is None else other)
            return self.k.vector([both[pick // self.lanes][pick % self.lanes] for pick in picks])
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        second = f"{self.llvm} poison" if other is None else other
        return self.k.emit(f"shufflevector {self}, {second}, <{len(picks)} x i32> <{mask}>", self.type, len(picks))

    def reduce(self, combine: Any) -> Value:
        """All lanes combined into a scalar, pairwise."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        total = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).reduce(combine)
        return combine(total, self[self.lanes - 1]) if self.lanes % 2 else total

    def sum(self) -> Value:
        return self.reduce(Value.__add__)

    def bits(self) -> Value:
        """A BOOL vector as an int64, lane 0 in the lowest bit."""
        if self.lanes == 1:
            return self.to(I64)
        packed = self.convert("bitcast", Type("bits", f"i{self.lanes}", 0), 1)
        return packed.convert("zext" if self.lanes < 64 else "bitcast", I64)

    def any(self) -> Value:
        return self.bits().ne(0)
