import functools
import itertools

from stridewise.bench import timing


def test_turns_go_back_and_forth():
    clock = itertools.count()
    assert timing.alternate([clock.__next__] * 3, rounds=3) == [[0, 5, 6], [1, 4, 7], [2, 3, 8]]


def test_a_race_leaves_out_the_warm_up_and_the_first_call_of_each_turn(monkeypatch):
    now, costs = [0], {"a": iter([100, 5, 2, 2, 2, 5, 2, 2, 2]), "b": iter([100, 20, 40])}

    def call(name):
        now[0] += next(costs[name])

    monkeypatch.setattr(timing, "retain_freed_memory", lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(timing.time, "perf_counter", lambda: now[0])
        found = timing.race([functools.partial(call, name) for name in costs], rounds=2, seconds=10)
    assert found == [2, 30]
