"""Gives a compiled graph's outputs the strides, and the sharing of memory, that they would have in eager.

The backend gets these right for most graphs, which are then compiled as they are. For the others, eager's answer is
worked out without data: copies that capture would drop are put back, and an output that still differs is restrided.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from stridewise.compat.shadow import has_fakes, hints, size_evaluator
from stridewise.layout import canonical, is_dense, span
from stridewise.pytorch.eager_layout.common import rescaled
from stridewise.pytorch.eager_layout.hazards import needs_shadow_run
from stridewise.pytorch.eager_layout.shadow import Placement, eager_outcome, layout_of

CompileGraph = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
Group = dict[int, Placement]  # the outputs that share one storage, by position

SIZES_KEPT = 1024
_DROPOUTS = (F.dropout, F.alpha_dropout)


def with_eager_strides(
    module: GraphModule, example_inputs: Sequence[Any], compile_graph: CompileGraph
) -> Callable[..., Any]:
    """Compile Dynamo's graph with `compile_graph`, and correct the outputs if capture can have changed them."""
    _remove_idle_dropout(module)
    if not needs_shadow_run(module.graph):
        return compile_graph(module, example_inputs)
    outcome = eager_outcome(module, module.graph, hints(example_inputs))
    corrections = _Corrections(module, example_inputs, outcome.placements)
    _restore_copies(module, outcome.lost_copies)
    return corrections.around(compile_graph(module, example_inputs))


def _restore_copies(module: GraphModule, nodes: Sequence[Node]) -> None:
    """Without its copy a later write would reach the source, and AOTAutograd could fail to rebuild a view."""
    for node in nodes:
        memory_format = node.kwargs.get("memory_format", torch.contiguous_format)
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.call_method("clone", node.args[:1], {"memory_format": memory_format}))
    if nodes:
        module.recompile()


class _Corrections:
    def __init__(self, module: GraphModule, example_inputs: Sequence[Any], placements: dict[int, Placement]) -> None:
        self._module, self._graph = module, copy.deepcopy(module.graph)  # as it is before the backend rewrites it
        # Dynamo's guards fix every size and stride, except for those that it passes in as integers.
        self._symbols = [i for i, value in enumerate(example_inputs) if isinstance(value, torch.SymInt)]
        # Under DDP a graph comes in pieces, whose example inputs are fakes and need not have eager's strides.
        example_sizes = None if has_fakes(example_inputs) else hints([example_inputs[i] for i in self._symbols])
        self._example = example_sizes, placements
        self._all_sizes = size_evaluator(module.graph)
        self._known: dict[Hashable, list[Group]] = {}  # the groups to correct, by the sizes or by their kind
        self._is_new = True

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            if self._is_new and has_fakes(inputs):  # DDP's way to find the next piece's inputs
                return compiled(*inputs)
            # Under one set of guards, eager's rules take other branches only where other sizes are 0 or 1.
            sizes = tuple([inputs[i] for i in self._symbols])
            kind = "kind", *[sizes if size is None else min(size, 2) for size in self._all_sizes(inputs)]
            groups = self._known.get(sizes, self._known.get(kind))
            if groups is None:
                return self._first_call(compiled, inputs, sizes, kind)
            return _placed(list(compiled(*inputs)), groups) if groups else compiled(*inputs)

        return run

    def _first_call(
        self, compiled: Callable[..., Any], inputs: Sequence[Any], sizes: tuple[int, ...], kind: Hashable
    ) -> list[Any]:
        self._is_new = False
        example_sizes, placements = self._example
        if sizes != example_sizes:
            placements = eager_outcome(self._module, self._graph, inputs).placements
        groups, outputs = _groups(placements), compiled(*inputs)
        placed = _placed(list(outputs), groups)
        wrong = {outputs[i].untyped_storage() for i in placements if placed[i] is not outputs[i]}
        groups = [group for group in groups if any(outputs[i].untyped_storage() in wrong for i in group)]
        if len(self._known) >= SIZES_KEPT:
            self._known = {}
        scales = all(x.offset == 0 and is_dense(x.layout) for group in groups for x in group.values())
        self._known[kind if scales else sizes] = groups
        return placed


def _remove_idle_dropout(module: GraphModule) -> None:
    """Eager's dropout returns its very input when there is nothing to drop. Capture would make a copy."""
    for node in [node for node in module.graph.nodes if node.target in _DROPOUTS]:
        call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        if call.arguments["p"] == 0 or call.arguments["training"] is False:
            node.replace_all_uses_with(call.arguments["input"])
            module.graph.erase_node(node)
            module.recompile()


def _groups(placements: dict[int, Placement]) -> list[Group]:
    """Views of inputs are left out: AOTAutograd makes them from the real inputs, with eager's own operators."""
    groups: dict[int, Group] = defaultdict(dict)
    for position, placement in placements.items():
        if not placement.is_input:
            groups[placement.storage][position] = placement
    return list(groups.values())


def _resized(placement: Placement, shape: Sequence[int]) -> Placement:
    return (
        placement if placement.layout.shape == shape else placement._replace(layout=rescaled(placement.layout, shape))
    )


def _placed(outputs: list[Any], groups: Sequence[Group]) -> list[Any]:
    taken: set[torch.UntypedStorage] = set()
    for noted in groups:
        group = {i: _resized(placement, outputs[i].shape) for i, placement in noted.items()}
        storages = {outputs[position].untyped_storage() for position in group}
        if len(storages) > 1 or storages <= taken or not _respell(outputs, group):
            _copy(outputs, group)
        else:
            taken |= storages
    return outputs


def _respell(outputs: list[Any], group: Group) -> bool:
    """Set strides that move no element: those of size-1 dimensions and empty tensors. False if that is not enough."""
    for position, placement in group.items():
        tensor, layout = outputs[position], placement.layout
        if tensor.stride() != layout.strides and tensor.shape == layout.shape:
            if canonical(layout_of(tensor)) != canonical(layout):
                return False
            outputs[position] = tensor.as_strided(layout.shape, layout.strides)
    return True


def _copy(outputs: list[Any], group: Group) -> None:
    """Move the outputs into one new storage. Autograd follows the copies."""
    sources = {position: outputs[position] for position in group}
    first = next(iter(sources.values()))
    if any(source.dtype != first.dtype for source in sources.values()):
        return  # views of one another's bits, which only the backend can place
    storage = first.new_empty(max(placement.offset + span(placement.layout) for placement in group.values()))
    for position, (layout, offset, *_) in group.items():
        # Of a broadcast dimension only one slice is stored.
        stored = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
        source = sources[position][stored]
        storage.as_strided(source.shape, layout.strides, offset).copy_(source)
    for position, (layout, offset, *_) in group.items():
        outputs[position] = storage.as_strided(layout.shape, layout.strides, offset)
