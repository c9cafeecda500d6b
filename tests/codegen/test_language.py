import ctypes
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch

from stridewise.codegen import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    TARGETS,
    U8,
    Address,
    Fixed,
    Int,
    assembly,
    compile_kernel,
    host_target,
    maths,
)
from stridewise.codegen.loader import caller
from stridewise.engines.procedure import Launch, Ref
from stridewise.errors import CodegenError
from stridewise.runtime.launches import address_of, run_launches

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")


class Arguments(NamedTuple):
    x: Address
    y: Address
    n: Int


@dataclass(frozen=True)
class Apply:
    function: object
    source: object = F32
    result: object = F32
    lanes: int = 8

    def emit(self, k):
        a = k.read(Arguments)
        x, y = a.x.cast(self.source), a.y.cast(self.result)
        with k.loop(0, a.n, self.lanes) as i:
            (y + i).store(self.function((x + i).load(self.lanes)))


SIGNATURE = Launch(None, Arguments(Ref(None), Ref(None), 0), 1).signature


def run(generator, x, dtype=None):
    y = torch.zeros_like(x, dtype=dtype)
    function = compile_kernel(generator, SIGNATURE, host_target())
    arguments = np.array([x.data_ptr(), y.data_ptr(), x.numel()])
    caller(function.address, ctypes.c_void_p)(arguments.ctypes.data)
    return y


def numbers():
    special = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 1e-42, 3e38, -3e38])
    powers = torch.logspace(-30, 12, 2000)
    return torch.cat([special, torch.linspace(-110, 110, 8000), torch.linspace(-3, 3, 4000), powers, -powers])


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "normal_cdf"])
def test_maths_matches_float64(name):
    x = numbers()
    expected = getattr(torch, name, torch.special.ndtr)(x.double())
    # The sigmoid's argument is rounded once before its power is taken; the normal tail is fitted in absolute error.
    rtol, atol = {"sigmoid": (1e-6, 1e-9), "normal_cdf": (0, 1.5e-7)}.get(name, (5e-7, 3e-45))
    function = getattr(maths, name)
    torch.testing.assert_close(run(Apply(function), x), expected.float(), rtol=rtol, atol=atol, equal_nan=True)
    torch.testing.assert_close(
        run(Apply(function, F64, F64, 4), x.double()), expected, rtol=1e-13, atol=1e-15, equal_nan=True
    )


@pytest.mark.parametrize("lanes", [1, 3, 8])
@pytest.mark.parametrize(("element", "dtype"), [(F16, torch.float16), (BF16, torch.bfloat16)])
def test_half_types_round_like_torch(element, dtype, lanes):
    x = torch.cat([numbers(), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11])]).repeat(24)
    narrow = run(Apply(lambda v: v, F32, element, lanes), x, dtype)
    torch.testing.assert_close(narrow, x.to(dtype), rtol=0, atol=0, equal_nan=True)
    wide = run(Apply(lambda v: v, element, F32, lanes), narrow, torch.float32)
    torch.testing.assert_close(wide, narrow.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("element", "dtype"), [(I16, torch.int16), (I8, torch.int8), (U8, torch.uint8)])
def test_dot_products_of_packed_integers(element, dtype, lanes):
    x = torch.randint(-(2**31), 2**31, (64,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    signed = x.view(torch.int16 if element is I16 else torch.int8)
    expected = x + (x.view(dtype).long() * signed).view(64, -1).sum(1).int()
    assert torch.equal(run(Apply(lambda v: v.k.dot(v, v, v, element), I32, I32, lanes), x), expected)


@pytest.mark.parametrize(
    ("name", "element", "instruction"),
    [
        ("avx2", I16, "vpmaddwd"),
        ("avx2-vnni", U8, "vpdpbusd"),
        ("avx512-vnni", U8, "vpdpbusd"),
        ("neon-dot", I8, "sdot"),
    ],
)
def test_dot_products_use_the_machines_instruction(name, element, instruction):
    target = TARGETS[name]
    generator = Apply(lambda v: v.k.dot(v, v, v, element), I32, I32, target.lanes(I32))
    assert instruction in assembly(generator, SIGNATURE, target)


def test_an_unknown_symbol_raises_instead_of_aborting():
    with pytest.raises(CodegenError, match="no_such_function"):
        run(Apply(lambda v: v.k.call("no_such_function", F32, v), lanes=1), torch.ones(1))


class Term(NamedTuple):
    start: Address
    step: Int
    factor: object


class Terms(NamedTuple):
    terms: tuple
    result: Address
    negated: bool


@dataclass(frozen=True)
class WeightedSum:
    def emit(self, k):
        a, total = k.read(Terms), 0.0
        for term in a.terms:
            value = (term.start.cast(F32) + k.item * term.step).load()
            total = total + (value if (factor := term.factor) is None else value * factor.to(F32))
        (a.result.cast(F32) + k.item).store(-total if a.negated else total)


def test_nested_arguments_arrive_and_only_fixed_ones_change_the_code():
    x, y = torch.arange(12.0), torch.empty(4)

    def launch(step, factor, negated):
        terms = (Term(address_of(x), step, factor), Term(address_of(x[1:]), Fixed(2), None))
        return Launch(WeightedSum(), Terms(terms, address_of(y), negated), 4)

    run_launches([launch(3, 0.5, True)])
    assert torch.equal(y, -(x[::3] * 0.5 + x[1:9:2]))
    assert launch(3, 0.5, True).signature == launch(1, 2.0, True).signature
    assert len({launch(*given).signature for given in ((3, 0.5, True), (Fixed(3), 0.5, True), (3, 0.5, False))}) == 3
