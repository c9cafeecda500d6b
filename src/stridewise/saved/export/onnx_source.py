"""An ONNX file as a source."""

from stridewise.ir.traced import Traced
from stridewise.onnx import OnnxModel
from stridewise.saved.export.examples import Example
from stridewise.saved.export.sources import Declared, Stored


class OnnxFile(Stored):
    def __init__(self, path: str) -> None:
        self._model = OnnxModel(path)
        super().__init__([Declared(*port) for port in self._model.inputs])

    def trace(self, example: Example) -> Traced:
        return self._model.trace([x.shape for x in example.types])
