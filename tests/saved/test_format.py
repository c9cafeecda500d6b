"""The file: what other tools make of it, and what `load` says of one that it cannot use."""

import json
import os
import stat
import zlib

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.saved import format
from stridewise.system import host
from tests.saved.harness import HERE, noise


def rewritten(data, change):
    """The file with `change(header, description)` applied, and the header's checksum made right again."""
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    description = json.loads(header["__metadata__"]["model"])
    change(header, description)
    header["__metadata__"]["model"] = json.dumps(description)
    text = json.dumps(header).encode()
    start = len(text).to_bytes(8, "little") + text
    return start + data[8 + length : -4] + zlib.crc32(start).to_bytes(4, "little")


def flipped(data, tensor):
    length = int.from_bytes(data[:8], "little")
    place = 8 + length + json.loads(data[8 : 8 + length])[tensor]["data_offsets"][1] - 1
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def with_header(text):
    return len(text).to_bytes(8, "little") + text


CODE = f"code.{host.machine()}"
DAMAGE = {
    "has only 0 bytes": lambda data: b"",
    "cut short.*its header needs more": lambda data: data[:100],
    "cut short: it has [0-9,]+ of its": lambda data: data[:-1],
    "damaged.*and should have": lambda data: data + b"\n",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "zip archive": lambda data: b"PK\3\4" + bytes(100),
    "does not start as one does": lambda data: b"<!DOCTYPE html><html>Not found</html>",
    "safetensors file that export did not write": lambda data: with_header(b"{}"),
    "claims a header of .* the limit is 8,388,608": lambda data: (1 << 60).to_bytes(8, "little") + data[8:],
    "makes no sense": lambda data: with_header(b'{"a":' * 100_000),
    "header does not match its checksum": lambda data: data.replace(b"image", b"imago"),
    "weights do not match": lambda data: flipped(data, "weight.2"),
    f"{CODE} does not match": lambda data: flipped(data, CODE),
    "newer release.*version 3": lambda data: rewritten(data, lambda h, d: h["__metadata__"].update(version="3")),
    "tensors, and the limit": lambda data: rewritten(data, lambda h, d: h.update(dict.fromkeys(range(70_000), 0))),
    "256 programs": lambda data: rewritten(data, lambda h, d: d.update(programs=d["programs"] * 257)),
    "larger than the limit": lambda data: rewritten(data, lambda h, d: d["parts"][CODE].update(size=1 << 40)),
    "makes no sense.*architectures": lambda data: rewritten(data, lambda h, d: d.pop("architectures")),
}


def first_free_descriptor():
    with open(os.devnull) as file:
        return file.fileno()


@pytest.mark.parametrize("message", DAMAGE)
def test_an_unusable_file_is_refused_with_its_cause(path, tmp_path, message):
    (tmp_path / "bad").write_bytes(DAMAGE[message](path.read_bytes()))
    free = first_free_descriptor()
    with pytest.raises(sw.Error, match=message):
        sw.load(tmp_path / "bad")
    assert first_free_descriptor() <= free


def test_what_is_no_file_is_refused(tmp_path):
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    for other in (tmp_path, *tmp_path.iterdir(), os.devnull):
        with pytest.raises(sw.Error, match="not a regular file"):
            sw.load(other)
    with pytest.raises(FileNotFoundError, match=r"cannot read .*missing") as caught:
        sw.load(tmp_path / "missing")
    assert isinstance(caught.value, sw.Error)
    with pytest.raises(sw.Error, match="expected the path"):
        sw.load(3)


def test_a_file_for_another_processor_names_its_targets(path, tmp_path, monkeypatch):
    other = "avx2" if host.machine() == "aarch64" else "neon"
    sw.export(torch.relu, (noise(3),), tmp_path / "other", targets=other)
    with pytest.raises(sw.Error, match=f"no target for this processor: it has {other}"):
        sw.load(tmp_path / "other")
    monkeypatch.setenv("STRIDEWISE_TARGET", other)
    with pytest.raises(sw.Error, match=f"STRIDEWISE_TARGET is '{other}', but .* has {HERE}"):
        sw.load(path)


def test_safetensors_reads_the_weights(net, path):
    with pytest.importorskip("safetensors").safe_open(path, "numpy") as file:
        assert file.metadata()["format"] == "stridewise"
        stored = [file.get_tensor(name) for name in file.keys() if name.startswith("weight.")]  # noqa: SIM118
    weights = [weight.numpy() for weight in net.state_dict().values() if weight.is_floating_point()]
    assert len(stored) == len(weights)  # once, for both batch sizes
    assert all(any(np.array_equal(weight, other) for other in stored) for weight in weights)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_files(tmp_path, failure):
    def pieces():
        yield b"half"
        raise failure

    paths = [tmp_path / "first", tmp_path / "second"]
    for path in paths:
        path.write_bytes(b"old")
    with pytest.raises(sw.Error if isinstance(failure, OSError) else KeyboardInterrupt):
        format.write_atomically({str(paths[0]): [b"new"], str(paths[1]): pieces()})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(paths, b"old")


def test_writing_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to("real")
    format.write_atomically({str(tmp_path / "link"): [b"new"]})
    assert (tmp_path / "real").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600
