"""Compares random nets with eager: `python -m tests.nets --count 2000`. Prints each that differs, as source."""

import argparse
import itertools
import math
import random
import sys
import time

from tests.nets.compare import Invalid, Shared, difference, shrunk
from tests.nets.net import generate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many nets that eager runs")
    parser.add_argument("--first", type=int, default=random.randrange(10**9), help="the first seed; by default fresh")
    parser.add_argument("--open", action="store_true", help="five shapes for each net, with dynamic=True")
    parser.add_argument("--shrink", action="store_true", help="cut each failing net down before it is printed")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    print(f"from seed {options.first}", flush=True)
    compared = failed = shared = 0
    for net in (generate(seed, options.open) for seed in itertools.count(options.first)):
        if compared == options.count or time.monotonic() > deadline:
            break
        try:
            found = difference(net)
        except Invalid:
            continue
        except Shared:
            found, shared = None, shared + 1
        compared += 1
        if found:
            failed += 1
            net = shrunk(net, found) if options.shrink else net
            print(f"{net}\n# {difference(net) if options.shrink else found}\n", flush=True)
    print(f"{failed} of {compared} nets differ; {shared} more do so under aot_eager too")
    sys.exit(bool(failed))


main()
