"""The host's target, on stand-ins for what LLVM and Linux report."""

import io
from dataclasses import replace

import pytest

from stridewise.codegen import target


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("fp asimd crc32", "neon"),
        ("fp asimd crc32 asimdrdm asimddp", "neon-dot"),
        ("fp asimd crc32 asimddp svebf16", "neon-dot"),
        ("fp asimd crc32 asimddp i8mm bf16", "neon-bf16"),
    ],
)
def test_arms_dot_products_are_found_though_llvm_omits_them(flags, expected, monkeypatch):
    monkeypatch.setattr(target.llvm, "get_host_cpu_features", lambda: {"neon": True, "crc": True, "sve": False})
    monkeypatch.setattr(target.llvm, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(target.system.host, "machine", lambda: "aarch64")
    monkeypatch.setattr(target.system, "architecture", lambda: "aarch64")
    monkeypatch.setattr(target, "open", lambda _: io.StringIO(f"processor\t: 0\nFeatures\t: {flags}\n"), raising=False)
    monkeypatch.setattr(target, "host_machine", target.host_machine.__wrapped__)
    found = target._host_target.__wrapped__("")
    assert found.name == expected and {"crc", "-sve"} <= found.machine.features


@pytest.mark.parametrize(
    ("has", "cpu", "expected"),
    [
        ("avx512-bf16", "znver4", "avx512-bf16"),
        ("avx512-bf16", "sapphirerapids", "avx512-vnni"),
        ("neon-bf16", "neoverse-v1", "neon-bf16"),
        ("neon-bf16", "apple-m4", "neon-dot"),
    ],
)
def test_bfloat16s_dot_product_is_chosen_only_where_it_pays(has, cpu, expected, monkeypatch):
    monkeypatch.setattr(target, "host_machine", lambda: replace(target.TARGETS[has].machine, cpu=cpu))
    found = target._host_target.__wrapped__("")
    assert (found.name, found.half_dot, found.slow_half_dot) == (expected, True, expected != has)
    assert not target._host_target.__wrapped__(has).slow_half_dot
