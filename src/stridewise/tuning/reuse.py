"""Keeps a new schedule to the packings that its weights have, from other shapes and from other graphs.

A layer gets a further one where that gains most for its bytes, until the budget is spent. A packing that serves one
shape alone counts as a further one from the start, since any other shape would add its own.
"""

import weakref
from collections.abc import Hashable

from stridewise.linking.steps import Role
from stridewise.planning.packings import SECOND_BYTES, SECOND_SHARE, Packing, Ranking, Use, loss, uses_in
from stridewise.planning.schedule import Schedule
from stridewise.runtime import WeightSet

_held: "weakref.WeakKeyDictionary[Schedule, list[tuple[Hashable, Packing]]]" = weakref.WeakKeyDictionary()


def _in_place(use: Use) -> list[Packing]:
    """To read the model's own tensor takes no memory."""
    return [Packing(use.names[use.weight.storage], 0)] * (use.weight.storage.role is Role.WEIGHT)


def _for_any_shape(use: Use) -> list[Packing]:
    return [packing for packing, (_, planned) in use.options.items() if not planned.choice.candidate.one_shape]


def reuse_packings(schedule: Schedule, weights: WeightSet, ranked: Ranking, precision: Hashable) -> None:
    """Weights go by their addresses, for they will be packed in the same ways again when their values change.

    Plans of another `precision` do not count, or their packings would keep this one from its own arithmetic.
    """
    names = [(x.data_ptr(), layout, x.dtype) for x, layout in zip(weights.tensors, weights.layouts, strict=True)]
    uses = [((precision, layer), use) for layer, use in uses_in(schedule, names, ranked)]
    held: dict[Hashable, list[Packing]] = {layer: [] for layer, _ in uses}
    for layer, packing in dict.fromkeys(pair for pairs in list(_held.values()) for pair in pairs):
        held.get(layer, []).append(packing)
    budget = SECOND_BYTES + SECOND_SHARE * sum(x.nbytes for x in weights.tensors)
    budget -= sum(packing.size for packings in held.values() for packing in packings[1:])

    def free(layer: Hashable, use: Use) -> list[Packing]:
        return held[layer] + _in_place(use) if held[layer] else _for_any_shape(use)

    wishes = [
        (loss([use], *free(layer, use)) / max(own.size, 1), layer, use, own)
        for layer, use in uses
        if (held[layer] or use.planned.choice.candidate.one_shape) and (own := use.packing) not in free(layer, use)
    ]
    for gain, layer, use, own in sorted(wishes, key=lambda wish: -wish[0]):
        if gain > 0 and own.size <= budget and own not in held[layer]:
            held[layer].append(own)
            budget -= own.size
        use.keep_to(free(layer, use))
    _held[schedule] = [(layer, own) for layer, use in uses if (own := use.packing) not in _in_place(use)]
