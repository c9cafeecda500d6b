from stridewise.native.arena import Lifetime, pack


def test_buffers_share_the_arena_only_when_their_lives_do_not_overlap():
    offsets, size = pack({"a": Lifetime(640, 0, 1), "b": Lifetime(100, 1, 2), "c": Lifetime(600, 2, 3)})
    assert (offsets, size) == ({"a": 0, "b": 640, "c": 0}, 768)
