"""A small typed vector language over llvmlite: targets as data, loops, vector maths, object loading."""

from stridewise.codegen.arguments import Address, Fixed, Int, Real
from stridewise.codegen.compiler import assembly, compile_count, compile_kernel
from stridewise.codegen.kernel import Index, Kernel, Pointer, Var
from stridewise.codegen.loader import Function
from stridewise.codegen.target import TARGETS, Target, host_target
from stridewise.codegen.values import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, Type, Value
from stridewise.store import BlobStore, cache_dir

__all__ = [
    "BF16",
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "TARGETS",
    "U8",
    "Address",
    "BlobStore",
    "Fixed",
    "Function",
    "Index",
    "Int",
    "Kernel",
    "Pointer",
    "Real",
    "Target",
    "Type",
    "Value",
    "Var",
    "assembly",
    "cache_dir",
    "compile_count",
    "compile_kernel",
    "host_target",
]
