"""The exception types. Each derives from `Error` and from the built-in type that eager raises for the same mistake."""


class Error(Exception):
    """The base of every error that stridewise raises."""


class ShapeError(Error, RuntimeError):
    """Sizes, strides or operator attributes that do not fit together."""


class DTypeError(Error, RuntimeError):
    """A dtype or device that the operator does not take."""


class UnsupportedError(Error, NotImplementedError):
    """A well-formed request that has no implementation."""


class DimensionError(Error, IndexError):
    """A dimension or index out of range."""


class IndexRangeError(Error, IndexError, RuntimeError):
    """An index, among a tensor's values, that lies outside its table. Eager's type depends on the operator."""


class DivisionError(Error, ZeroDivisionError, RuntimeError):
    """An integer divided by zero. Eager raises a RuntimeError that says ZeroDivisionError."""


class CheckError(Error, RuntimeError):
    """An assertion in a saved model does not hold for the values of a call."""


class ArgumentError(Error, ValueError):
    """An argument with a wrong value."""


class ArgumentTypeError(Error, TypeError):
    """An argument of a wrong type."""


class FormatError(Error, ValueError):
    """A stored file or state that cannot be read."""


class FileError(Error, OSError):
    """A file that the system cannot open, read or write."""

    @staticmethod
    def of(error: OSError, verb: str, path: str) -> "FileError":
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        return kind(f"cannot {verb} {path}: {error.strerror or error}")


class MissingFileError(FileError, FileNotFoundError):
    """A file or a folder that does not exist."""


class NoPlanError(Error, RuntimeError):
    """No engine can run an operator under the policy."""


class AllocationError(Error, RuntimeError, MemoryError):
    """An output or a workspace could not be allocated."""


class CodegenError(Error, RuntimeError):
    """Generated code could not be compiled or loaded. This is a bug in stridewise or in an engine."""


class StridewiseWarning(UserWarning):
    """The category of every warning that stridewise gives."""
