"""ONNX's element types, and the tensors that a file stores, within itself or beside it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from stridewise.errors import FormatError, UnsupportedError
from stridewise.ir.arrays import NUMPY
from stridewise.ir.types import DType

DTYPES: dict[int, DType] = {
    TensorProto.DOUBLE: DType.float64,
    TensorProto.FLOAT: DType.float32,
    TensorProto.FLOAT16: DType.float16,
    TensorProto.BFLOAT16: DType.bfloat16,
    TensorProto.INT64: DType.int64,
    TensorProto.INT32: DType.int32,
    TensorProto.INT16: DType.int16,
    TensorProto.INT8: DType.int8,
    TensorProto.UINT8: DType.uint8,
    TensorProto.BOOL: DType.bool,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
# Types that no kernel reads, with one that holds all their values. Weights may be stored in them.
_WIDER = {
    **dict.fromkeys(("int2", "int4", "uint2", "uint4"), DType.int8),
    **dict.fromkeys(("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"), DType.float32),
    **dict.fromkeys(("float8e8m0", "float4e2m1"), DType.float32),
    "uint16": DType.int32,
    "uint32": DType.int64,
}
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4e2m1": 4}
MAX_RANK = 32
_LFS_HEADER = b"version https://git-lfs."


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"stridewise has no kernels for the type {type_name(code)}")
    return DTYPES[code]


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise UnsupportedError(f"a tensor has {rank} dimensions, above the limit of {MAX_RANK}")


def check_not_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_HEADER)) == _LFS_HEADER:
            raise FormatError(f"{str(path)!r} is a Git LFS pointer, and not the data itself; run `git lfs pull`")


class Stored:
    """An initializer or a tensor attribute. It is decoded when first needed, and once."""

    def __init__(self, proto: TensorProto, model: Path) -> None:
        self.proto, self._model = proto, model
        self.code = proto.data_type
        self._external = {entry.key: entry.value for entry in proto.external_data}

    @property
    def data_file(self) -> Path | None:
        """Where its external data is: beside the model, or else beside what the model is a link to."""
        if self.proto.data_location != TensorProto.EXTERNAL:
            return None
        with self._reading():
            places = [(folder / self._location).resolve() for folder in self._folders]
            return next(filter(Path.is_file, places), places[0])

    @functools.cached_property
    def array(self) -> np.ndarray:
        """In one of our own types, which may be wider than the file's."""
        proto = self.proto
        dtype = _WIDER.get(type_name(self.code)) or dtype_of(self.code)
        check_rank(len(proto.dims))
        if min(proto.dims, default=0) < 0:
            raise self._misfit()
        if path := self.data_file:
            proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=self._external_bytes(path))
        try:
            return numpy_helper.to_array(proto).astype(NUMPY[dtype], copy=False)
        except (ValueError, TypeError) as error:
            raise self._misfit() from error

    @property
    def _location(self) -> str:
        return self._external.get("location", "")

    @property
    def _folders(self) -> tuple[Path, Path]:
        """A model hub's cache links the model and its data to two files of one folder elsewhere."""
        return self._model.parent.resolve(), self._model.resolve().parent

    def _misfit(self) -> FormatError:
        return self._fault(f"is damaged: its data does not fit its shape {list(self.proto.dims)}")

    def _fault(self, what: str) -> FormatError:
        return FormatError(f"{self._model}: the tensor {self.proto.name!r} {what}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FormatError:
            raise
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise self._fault(f"has external data in {self._location!r} that cannot be read: {error!r}") from None

    def _external_bytes(self, path: Path) -> bytes:
        """Its shape says how many there are. The file need not, and some write 0 for a length left open."""
        bits = _PACKED_BITS.get(type_name(self.code)) or 8 * helper.tensor_dtype_to_np_dtype(self.code).itemsize
        location, length = self._location, -(-math.prod(self.proto.dims) * bits // 8)
        with self._reading():
            if not any(map(path.is_relative_to, self._folders)):
                raise self._fault(f"has its external data in {location!r}, which is outside the model's folder")
            if not path.is_file():
                raise self._fault(f"has its external data in {location!r}, which is missing from the model's folder")
            check_not_pointer(path)
            if int(self._external.get("length", 0)) not in (0, length):
                raise self._misfit()
            size, offset = path.stat().st_size, int(self._external.get("offset", 0))
            if not 0 <= offset <= size - length:
                raise self._fault(
                    f"needs bytes {offset} to {offset + length} of its external data, but {location!r} is cut short "
                    f"at {size}"
                )
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
