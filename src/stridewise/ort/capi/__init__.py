"""Where ONNX Runtime keeps its errors."""

from stridewise.ort.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
