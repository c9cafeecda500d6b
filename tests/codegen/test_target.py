"""The host's target, on stand-ins for what LLVM and Linux report."""

import io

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
