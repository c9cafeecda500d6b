"""ONNX Runtime's errors, under the name that programs import them by."""

from stridewise.errors import Error


class Fail(Error):
    status = "1 : FAIL"


class InvalidArgument(Error):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(Error):
    status = "3 : NO_SUCHFILE"


class NoModel(Error):
    status = "4 : NO_MODEL"


class EngineError(Error):
    status = "5 : ENGINE_ERROR"


class RuntimeException(Error):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(Error):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(Error):
    status = "8 : MODEL_LOADED"


class NotImplemented(Error):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(Error):
    status = "10 : INVALID_GRAPH"


class EPFail(Error):
    status = "11 : EP_FAIL"
