"""Open sizes as text, for messages and reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stridewise.layout.sizes import TESTS, Atom, Open, real_of

if TYPE_CHECKING:
    from stridewise.layout.space import Space

_KEPT = 200  # characters at each end
_SIGNS = {"div": "//", "plus": "+", "times": "*", "over": "/", "less": "<"}


def _is_test(size: Any) -> bool:
    """Whether it is a comparison, or an `and` or an `or` of some."""
    if not isinstance(size, Open) or list(size.terms.values()) != [1]:
        return False
    atoms = (size.space.atoms[atom] for atom in next(iter(size.terms)))
    return all(a.function in TESTS or (a.function == "max" and all(map(_is_test, a.arguments))) for a in atoms)


def spelled(size: Any) -> str:
    """A long one loses its middle. Each layer may use its input's size several times, so text grows exponentially."""
    if not isinstance(size, Open):
        return str(size)
    if (key := ("spelled", size.number)) not in size.space.memo:
        text = _in_full(size)
        size.space.memo[key] = text if len(text) <= 2 * _KEPT else f"{text[:_KEPT]} ... {text[-_KEPT:]}"
    return str(size.space.memo[key])


def _in_full(size: Open) -> str:
    if _is_test(size) and len(tests := next(iter(size.terms))) > 1:
        return " and ".join(_spelled_atom(size.space, size.space.atoms[atom], False) for atom in tests)
    parts: list[str] = []
    for monomial, factor in sorted(size.terms.items(), key=lambda term: (term[1] < 0, not term[0], term[0])):
        bare = len(monomial) == factor == len(size.terms) == 1
        names = [_spelled_atom(size.space, size.space.atoms[atom], bare) for atom in monomial]
        parts += "-" if factor < 0 else "+", "*".join([str(abs(factor))] * (abs(factor) != 1 or not names) + names)
    return " ".join(parts).removeprefix("+ ")


def _spelled_atom(space: Space, atom: Atom, bare: bool) -> str:
    function, arguments = atom.function, atom.arguments
    if function in ("given", "read"):
        return space.names[arguments[0]]
    if function == "ne" and _is_test(arguments[0]):
        text = spelled(arguments[0])
    elif function in TESTS:
        sides = ({m: f * sign for m, f in arguments[0].terms.items() if f * sign > 0} for sign in (1, -1))
        left, right = map(space.size, sides)
        relation = {"ge": ">=", "eq": "==", "ne": "!="}[function]
        text = f"{left} {relation} {right}" if type(left) is Open else f"{right} {relation.replace('>', '<')} {left}"
    elif function == "max" and all(map(_is_test, arguments)):
        text = " or ".join(map(str, arguments))
    elif function in _SIGNS:
        shown = [str(a if isinstance(a, Open) or function == "div" else real_of(a)) for a in arguments]
        text = f" {_SIGNS[function]} ".join(f"({a})" if " " in a or "*" in a else a for a in shown)
    elif function in ("real", "single"):
        text = spelled(arguments[0])
        bare = bare or " " not in text
    else:
        return f"{function}({', '.join(map(spelled, arguments))})"
    return text if bare else f"({text})"
