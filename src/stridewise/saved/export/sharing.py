"""One packing of each layer's weights for all the shapes and batch sizes of a file.

A layer gets the packing that costs the shapes least, in shares of their own times. It gets a second where that gains
most for its bytes, until the budget is spent.
"""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence

from stridewise.planning.packings import SECOND_BYTES, SECOND_SHARE, Ranking, Use, loss, uses_in
from stridewise.planning.schedule import Schedule
from stridewise.saved.export.weights import Weight


def share(schedules: Mapping[Schedule, Sequence[Weight | None]], ranked: Ranking, rare: Collection[Schedule]) -> None:
    """Change the candidates of the schedules, each of which comes with its weights. The `rare` have no say."""
    layers: dict[Hashable, list[Use]] = {}
    for schedule, weights in schedules.items():
        for layer, use in uses_in(schedule, weights, ranked, schedule in rare):
            layers.setdefault(layer, []).append(use)

    allowed, seconds_by_gain = {}, []
    for layer, uses in layers.items():
        if len({use.packing for use in uses}) > 1:
            packings = list(dict.fromkeys(packing for use in uses for packing in use.options))
            first = min(packings, key=functools.partial(loss, uses))
            allowed[layer] = [first]
            gains = {other: loss(uses, first) - loss(uses, first, other) for other in packings}
            seconds_by_gain += [(gain / max(other.size, 1), layer, other) for other, gain in gains.items() if gain > 0]
    stored = {weight for weights in schedules.values() for weight in weights if weight}
    budget = SECOND_BYTES + SECOND_SHARE * sum(len(weight.data) for weight in stored)
    for _, layer, second in sorted(seconds_by_gain, key=lambda entry: -entry[0]):
        if len(allowed[layer]) == 1 and second.size <= budget:
            allowed[layer].append(second)
            budget -= second.size
    for layer, packings in allowed.items():
        for use in layers[layer]:
            use.keep_to(packings)
