"""The size arithmetic of a program with open sizes: its instructions, and the loop that runs them.

They work on the words of the driver's table, and so write launches' arguments in place. An instruction is two words:
an operation and the word that it sets, then its two operands' words, in 32 bits each. They are interpreted, which
takes a few nanoseconds each and spares every program a compile.
"""

from collections.abc import Callable

from stridewise.codegen import F32, F64, I64, Kernel, Pointer, Value
from stridewise.layout.sizes import HUGE

HOLDS, TOO_LARGE = 0, -1  # verdicts. Any other is the number of the guard that fails, from 1


def _real(a: Value) -> Value:
    return a.bitcast(F64)


def _divided(k: Kernel, a: Value, b: Value) -> Value:
    divisor = k.max(b, 1)
    return k.select(b > 0, k.select(a < 0, a - divisor + 1, a) / divisor, 0)


def _floor(k: Kernel, a: Value, _: Value) -> Value:
    """Without the intrinsic, which the oldest processors would take from the C library."""
    real = k.select(abs(_real(a)) < float(HUGE), _real(a), 0.0)
    return real.to(I64) - (real.to(I64).to(F64) > real).to(I64)


# As `layout.sizes.FUNCTIONS` defines them, the commonest first.
_FUNCTIONS: dict[str, Callable[[Kernel, Value, Value], Value]] = {
    "copy": lambda k, a, b: a,
    "mul": lambda k, a, b: a * b,
    "add": lambda k, a, b: a + b,
    "div": _divided,
    "max": lambda k, a, b: k.max(a, b),
    "min": lambda k, a, b: k.min(a, b),
    "ge": lambda k, a, b: (a >= 0).to(I64),
    "eq": lambda k, a, b: a.eq(0).to(I64),
    "ne": lambda k, a, b: a.ne(0).to(I64),
    "isqrt": lambda k, a, b: k.intrinsic("sqrt", k.max(a, 0).to(F64)).to(I64),
    "real": lambda k, a, b: a.to(F64).bitcast(I64),
    "floor": _floor,
    "less": lambda k, a, b: (_real(a) < _real(b)).to(I64),
    "single": lambda k, a, b: _real(a).to(F32).to(F64).bitcast(I64),
    "sqrt": lambda k, a, b: k.intrinsic("sqrt", _real(a)).bitcast(I64),
    "plus": lambda k, a, b: (_real(a) + _real(b)).bitcast(I64),
    "times": lambda k, a, b: (_real(a) * _real(b)).bitcast(I64),
    "over": lambda k, a, b: (_real(a) / _real(b)).bitcast(I64),
}
_MAGNITUDES: dict[str, Callable[[Value, Value], Value]] = {
    "mul": lambda a, b: a.to(F64) * b.to(F64),
    "add": lambda a, b: a.to(F64) + b.to(F64),
    "floor": lambda a, b: _real(a) + (_real(a) - _real(a)),  # an infinity becomes NaN, which is not too large
}
# "check" stops with its second operand as the verdict, unless its first is true. "stop" stops with `HOLDS`.
OPERATIONS = (*_FUNCTIONS, "check", "stop")


def instruction(operation: str, result: int = 0, a: int = 0, b: int = 0) -> tuple[int, int]:
    return OPERATIONS.index(operation) | result << 32, a | b << 32


def run(k: Kernel, table: Pointer, first: Value) -> Value:
    """Run the instructions from word `first` on, and give the verdict. No result can wrap round unseen."""
    place, verdict = k.var(first), k.var(HOLDS)
    with k.forever() as leave_if:
        head, operands = ((table + place.value + word).load() for word in range(2))
        operation, result = head & 0xFFFFFFFF, table + (head >> 32)
        a, b = (table + (operands & 0xFFFFFFFF)).load(), (table + (operands >> 32)).load()
        place.value += 2
        with k.switch(operation) as case:
            for number, (name, function) in enumerate(_FUNCTIONS.items()):
                with case(number):
                    result.store(function(k, a, b))
                    if name in _MAGNITUDES:
                        verdict.value = k.select(abs(_MAGNITUDES[name](a, b)) >= float(HUGE), TOO_LARGE, HOLDS)
            with case(OPERATIONS.index("check")):
                verdict.value = k.select(a.eq(0), b, HOLDS)
        leave_if(verdict.value.ne(HOLDS) | operation.eq(OPERATIONS.index("stop")))
    return verdict.value
