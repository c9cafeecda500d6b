"""Polynomials with integer coefficients, in which open sizes are written. A variable is a number."""

import itertools
import math
from collections.abc import Callable, Iterable

Monomial = tuple[int, ...]  # its variables, in order, each as often as its power
Terms = dict[Monomial, int]  # no coefficient is zero
Interval = tuple[int, int]  # both ends included


def summed(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    total: Terms = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    return {monomial: factor for monomial, factor in total.items() if factor}


def product(a: Terms, b: Terms) -> Terms:
    return summed((tuple(sorted(m + n)), f * g) for m, f in a.items() for n, g in b.items())


def _leading(terms: Terms) -> Monomial:
    return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))


def quotient(a: Terms, b: Terms) -> Terms | None:
    """a / b, if that leaves no remainder."""
    found: Terms = {}
    divisor = _leading(b)
    while a:
        monomial = _leading(a)
        rest = list(monomial)
        for variable in divisor:
            if variable not in rest:
                return None
            rest.remove(variable)
        factor, remainder = divmod(a[monomial], b[divisor])
        if remainder:
            return None
        found[tuple(rest)] = factor
        a = summed(itertools.chain(a.items(), product({tuple(rest): -factor}, b).items()))
    return found


def evaluated(terms: Terms, value_of: Callable[[int], int]) -> int:
    return sum(math.prod(map(value_of, monomial), start=factor) for monomial, factor in terms.items())


def times(a: Interval, b: Interval) -> Interval:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def _term_by_term(terms: Terms, range_of: Callable[[int], Interval]) -> Interval:
    low = high = 0
    for monomial, factor in terms.items():
        term = factor, factor
        for variable in monomial:
            term = times(term, range_of(variable))
        low, high = low + term[0], high + term[1]
    return low, high


def extremes(terms: Terms, range_of: Callable[[int], Interval]) -> Interval:
    """Bounds on its value. Counting each variable from its least value shows that n·t − t is not negative for n ≥ 1."""
    low, high = _term_by_term(terms, range_of)
    if not 2 <= len(terms) <= 8 or not 2 <= max(map(len, terms)) <= 5:
        return low, high
    parts: list[tuple[Monomial, int]] = []
    for monomial, factor in terms.items():
        term: Terms = {(): factor}
        for variable in monomial:
            term = product(term, {(variable,): 1, (): range_of(variable)[0]})
        parts += term.items()
    least, most = _term_by_term(summed(parts), lambda variable: (0, range_of(variable)[1] - range_of(variable)[0]))
    return max(low, least), min(high, most)
