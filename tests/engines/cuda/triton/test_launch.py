"""What Triton needs of the system, on stand-ins for a compiler and for Python's headers."""

import sys
import sysconfig

import pytest

from stridewise.engines.cuda.device import Device
from stridewise.engines.protocol import Declined


def test_it_declines_without_a_compiler_or_pythons_headers(tmp_path, monkeypatch):
    from stridewise.engines.cuda.triton import _launch

    def load():
        return _launch.load((None, (), (), 1), Device("H100", 90, 132, index=0))

    monkeypatch.setattr(_launch, "compiled", lambda *_: None)
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_: {"include": str(tmp_path)})
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    with pytest.raises(Declined, match="C compiler"):
        load()
    monkeypatch.setenv("CC", sys.executable)
    with pytest.raises(Declined, match=r"Python\.h"):
        load()
    (tmp_path / "Python.h").touch()
    assert callable(load())
