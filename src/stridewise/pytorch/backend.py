"""The `torch.compile` backend."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from stridewise import system
from stridewise.codegen import host_target
from stridewise.codegen.permission import was_denied
from stridewise.compat.capture import (
    aot_autograd,
    boxed,
    guard_on_absent_hooks,
    raise_recompile_limit,
    traced_modules,
    unwatched,
    weight_positions,
)
from stridewise.compat.guards.frames import input_sources
from stridewise.compat.training import keep_saved_tensors
from stridewise.compat.wrappers import bypassing, register, wrappers_are_idle
from stridewise.engines import ATEN
from stridewise.errors import ArgumentError, NoPlanError, StridewiseWarning
from stridewise.planning.policy import Policy
from stridewise.pytorch import direct_call
from stridewise.pytorch.calling import on_one_tuple
from stridewise.pytorch.capture.ahead_of_time import storable
from stridewise.pytorch.capture.data_writes import assigns_data, drop_idle_assignments, write_inputs_last
from stridewise.pytorch.capture.host_rewrites import prepare
from stridewise.pytorch.capture.output_strides import with_eager_strides
from stridewise.pytorch.capture.partition import REASON, partition
from stridewise.pytorch.capture.recurrent import keep_recurrences_whole
from stridewise.pytorch.capture.region import Stage, is_symbolic
from stridewise.pytorch.capture.training.dropout import DECOMPOSITIONS, DRAW, keep_attention_whole
from stridewise.pytorch.capture.training.saved_tensors import divide
from stridewise.pytorch.capture.whole_ops import keep_whole
from stridewise.pytorch.lowering.table import fake
from stridewise.pytorch.methods import compile_methods
from stridewise.pytorch.reporting import recording, silence
from stridewise.pytorch.reporting.bookkeeping import is_bookkeeping
from stridewise.runtime import masks

_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}
_EVAL_WITH_GRAD = (
    "the model is in eval() mode but gradients are on, so it runs as a training graph that saves every activation "
    "and packs its weights at every call; for inference, call it under torch.no_grad() or torch.inference_mode()"
)

# Dynamo decides these before it first calls a backend.
keep_recurrences_whole()
silence.break_silence()
compile_methods()
direct_call.install()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, StridewiseWarning, stacklevel=2)


def policy_of(options: Mapping[str, Any] | None, mode: str | None) -> Policy:
    if mode is not None and mode not in _MODES:
        raise ArgumentError(f"unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    return Policy.from_options({**(options or {}), **_MODES[mode or "default"]})


class _Recorded(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: recording.Recorder) -> None:
        super().__init__(module)
        self._recorder, self.extra_traceback = recorder, False

    def run_node(self, node: fx.Node) -> Any:
        run = functools.partial(super().run_node, node)
        if DRAW in (node.target, *node.args):  # a checkpoint passes it to an operator that keeps the generator's state
            obstacle = masks.obstacle()
            return self._recorder.add_call(DRAW, run, obstacle or "", engine=ATEN if obstacle else masks.ENGINE)
        reason = node.meta.get(REASON)
        return self._recorder.add_call(node.target, run, reason) if reason else run()


def compile_aten_graph(
    module: fx.GraphModule,
    policy: Policy,
    weights: frozenset[int] = frozenset(),
    warning: str | None = None,
    stage: Stage = "inference",
) -> Any:
    """A functional ATen graph as a boxed callable. `weights` are the positions of inputs that seldom change."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    constants = {
        node for position, node in enumerate(placeholders) if position in weights and not is_symbolic(fake(node))
    }
    prepare(module.graph)
    parts = partition(module, constants, policy, stage)
    write_inputs_last(parts)
    left = [node for node in parts.graph.nodes if node.meta.get(REASON) and not is_bookkeeping(node.target)]
    refusal = None
    if left and not policy.fallback:
        reasons = "".join(dict.fromkeys(f"\n  {node.target}: {node.meta[REASON]}" for node in left))
        refusal = f"these operators would run on ATen, but the policy has fallback=False:{reasons}"
    if stage == "inference":
        parts = on_one_tuple(parts)
    forward, spread = parts.forward, stage == "forward"

    def run(args: Sequence[Any]) -> Sequence[Any]:
        silence.note_run()
        if refusal:  # raised here, because Dynamo would wrap an error of compiling in one of its own
            raise NoPlanError(refusal)
        if stage == "inference":
            args = tuple(args)
        recorder = recording.current()
        if recorder is None:
            return forward(*args) if spread else forward(args)
        if warning and warning not in recorder.report.warnings:
            recorder.report.warnings.append(warning)
        with unwatched():
            if not recorder.timed:
                return forward(*args) if spread else forward(args)
            return _Recorded(parts, recorder).run(*args if spread else [args])

    return boxed(run)


@storable
def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `options` are the fields of `Policy`."""
    policy = policy_of(options, mode)
    register("stridewise", backend)
    raise_recompile_limit()
    guard_on_absent_hooks()
    if host_target() is None and not was_denied():
        lack = "they need AVX2 or NEON" if system.architecture() else system.no_port()
        _warn_once(f"stridewise has no CPU kernels for this platform ({lack}), so ATen does the work")
    modules = traced_modules()
    in_eval = bool(modules) and not any(traced.training for traced in modules)

    kinds = [type(x) for x in example_inputs]  # not the inputs themselves, which the graph would keep alive
    bare: list[Any] = []  # the inference graph, if it can do without AOTAutograd's wrappers

    def inference(graph: fx.GraphModule, _: Any) -> Any:
        idle = wrappers_are_idle(graph, kinds)
        run = compile_aten_graph(graph, policy, weight_positions())
        bare.extend([run] * idle)
        return run

    def forward(graph: fx.GraphModule, _: Any) -> Any:
        if in_eval:
            _warn_once(_EVAL_WITH_GRAD)
        return compile_aten_graph(graph, policy, warning=_EVAL_WITH_GRAD if in_eval else None, stage="forward")

    def backward(graph: fx.GraphModule, _: Any) -> Any:
        keep_saved_tensors()
        return compile_aten_graph(graph, policy, stage="backward")

    sources = input_sources(module)
    keep_whole(module)
    keep_attention_whole(module)
    drop_idle_assignments(module)
    compiler = aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=divide,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=assigns_data(module),
    )

    def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        wrapped = compiler(graph, inputs)
        return bypassing(wrapped, bare.pop()) if bare else wrapped

    return direct_call.leaving_routes(with_eager_strides(module, example_inputs, compile_graph), sources)
