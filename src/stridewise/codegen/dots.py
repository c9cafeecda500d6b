"""Dot products within 32-bit lanes: each machine's instruction, and a portable form of it."""

from stridewise.codegen.values import BF16, BFLOAT, F32, I8, I16, I32, U8, Type, Value

# For an element and a number of lanes: a feature, and the intrinsic that it brings.
_INSTRUCTIONS: dict[tuple[Type, int], list[tuple[str, str]]] = {
    (U8, 16): [("avx512vnni", "x86.avx512.vpdpbusd.512")],
    (U8, 8): [(feature, "x86.avx512.vpdpbusd.256") for feature in ("avx512vnni", "avxvnni")],
    (I8, 4): [("dotprod", "aarch64.neon.sdot.v4i32.v16i8")],
    (I16, 16): [("avx512vnni", "x86.avx512.vpdpwssd.512"), ("avx512bw", "x86.avx512.pmaddw.d.512")],
    (I16, 8): [("avxvnni", "x86.avx512.vpdpwssd.256"), ("avx2", "x86.avx2.pmadd.wd")],
    (BF16, 16): [("avx512bf16", "x86.avx512bf16.dpbf16ps.512")],
    (BF16, 8): [("avx512bf16", "x86.avx512bf16.dpbf16ps.256")],
    (BF16, 4): [("bf16", "aarch64.neon.bfdot.v4f32.v8bf16")],
}

_BYTE_PAIRS = {16: ("avx512bw", "x86.avx512.pmaddubs.w.512"), 8: ("avx2", "x86.avx2.pmadd.ub.sw")}


def byte_pairs(a: Value, b: Value) -> Value:
    """For each two of a's unsigned and b's signed bytes, the sum of their products, saturated to an int16."""
    k, lanes = a.k, 2 * a.lanes
    feature, name = _BYTE_PAIRS.get(a.lanes, ("", ""))
    if feature in k.target.machine.features:
        return k.call(f"llvm.{name}", I16, a.bitcast(I8), b.bitcast(I8), lanes=lanes)
    a, b = a.bitcast(I16), b.bitcast(I16)
    return k.intrinsic("sadd.sat", (a & 0xFF) * (b << 8).signed_shift(8), (a >> 8) * b.signed_shift(8))


def widened_sum(total: Value, halves: Value) -> Value:
    """Each int32 of total, plus the two int16 in the same place."""
    return dot(total, halves.bitcast(I32), total.k.constant(0x10001, I32, total.lanes), I16)


def dot(total: Value, a: Value, b: Value, element: Type) -> Value:
    """`Kernel.dot`."""
    k, lanes = total.k, total.lanes
    for feature, name in _INSTRUCTIONS.get((element, lanes), ()):
        if feature in k.target.machine.features:
            passed = BFLOAT if element is BF16 else I16 if element is I16 else I8
            operands = a.bitcast(passed), b.bitcast(passed)
            if "vpdpwssd" in name:  # or LLVM splits it in two, for a latency that a tile has no need of
                k.tunings.add("fast-dpwssd")
            if "pmadd" in name:
                return total + k.call(f"llvm.{name}", I32, *operands, lanes=lanes)
            return k.call(f"llvm.{name}", total.type, total, *operands, lanes=lanes)
    if element is BF16:
        total = k.fma((a & -0x10000).bitcast(F32), (b & -0x10000).bitcast(F32), total)
        return k.fma((a << 16).bitcast(F32), (b << 16).bitcast(F32), total)
    width = 4 // element.size
    a, b = a.bitcast(element), b.bitcast(I16 if element is I16 else I8)
    for part in range(width):  # parted before they are widened, so that NEON's widening multiply-add applies
        picks = range(part, lanes * width, width)
        total = total + a.shuffle(picks).to(I32) * b.shuffle(picks).to(I32)
    return total
