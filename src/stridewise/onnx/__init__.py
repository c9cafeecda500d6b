"""Reads ONNX files into `ir` graphs, without torch."""

import importlib.util

from stridewise.errors import UnsupportedError

if importlib.util.find_spec("onnx") is None:
    raise UnsupportedError("reading an ONNX file needs the package onnx: pip install 'stridewise[onnx]'")

from stridewise.onnx.model import OnnxModel

__all__ = ["OnnxModel"]
