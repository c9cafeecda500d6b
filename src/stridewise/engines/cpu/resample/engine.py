"""Upsampling and edge padding, as tables for the separable kernels; and shuffles, as one copy."""

from stridewise.engines.cpu.builder import Builder, CpuEngine, check_result_fits
from stridewise.engines.cpu.elementwise.pointwise import add_copy
from stridewise.engines.cpu.resample.separable import add_windows
from stridewise.engines.cpu.resample.tables import taps_of
from stridewise.engines.registry import register
from stridewise.ir.ops import EdgePad, Permute, Regroup, Reshape, Upsample


@register
class ResampleEngine(CpuEngine):
    name = "cpu.resample"
    ops = (Upsample, EdgePad)

    def add_launches(self, b: Builder) -> None:
        op, x = b.problem.anchor, b.inputs[0]
        assert isinstance(op, Upsample | EdgePad)
        check_result_fits(b)
        add_windows(b, x, [taps_of(b, op, axis, extent) for axis, extent in enumerate(x.shape[2:])])


@register
class RegroupEngine(CpuEngine):
    name = "cpu.regroup"
    ops = (Regroup,)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.op
        assert isinstance(op, Regroup)
        source = b.inputs[0].viewed(Reshape(op.sizes)).viewed(Permute(op.order))
        add_copy(b, source, b.outputs[0].viewed(Reshape(source.shape)))
