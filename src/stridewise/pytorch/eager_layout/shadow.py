"""Works out what eager would return for Dynamo's graph, by running it on tensors without data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Interpreter, Node

from stridewise.compat.schemas import Operator, is_mutable
from stridewise.compat.shadow import NEEDS_DATA, example_tensors, shadow_run, tree_leaves, tree_map_only
from stridewise.layout import Layout, contiguous
from stridewise.pytorch.eager_layout import TensorMeta, has_rule, result_layouts
from stridewise.pytorch.eager_layout.hazards import name_of

_MAY_COPY = frozenset(["contiguous", "to", "reshape", "reshape_as", "flatten", "ravel"])


class Placement(NamedTuple):
    """Where one output lies in eager."""

    layout: Layout
    offset: int
    storage: int  # outputs that share memory have the same number
    is_input: bool  # whether that memory is an input's


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _by_rule(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    results = [result] if isinstance(result, torch.Tensor) else result
    args, kwargs = tree_map_only(torch.Tensor, lambda x: TensorMeta(layout_of(x), x.dtype, x.device), (args, kwargs))
    layouts = result_layouts(op, args, kwargs, [None if x is None else (tuple(x.shape), x.dtype) for x in results])

    def restrided(x: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
        if x is None or x.stride() == layout.strides:
            return x
        return x.as_strided(x.shape, layout.strides) if op.is_view else x.new_empty_strided(x.shape, layout.strides)

    corrected = list(map(restrided, results, layouts))
    return corrected[0] if isinstance(result, torch.Tensor) else type(result)(corrected)


class _Corrector:
    """Sets each operator's strides by the table, and notes the storages whose strides the table cannot vouch for."""

    def __init__(self) -> None:
        self.doubtful: set[torch.UntypedStorage] = set()

    def __call__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        results = _tensors(result)
        if not results or is_mutable(op):
            return result
        operands = _tensors((args, kwargs))
        doubtful = bool(self.doubtful) and any(x.untyped_storage() in self.doubtful for x in operands)
        if has_rule(op):
            result = _by_rule(op, args, kwargs, result)
        elif not op.is_view:
            doubtful = doubtful or any(layout_of(x) != contiguous(x.shape) for x in operands + results)
        if doubtful and not op.is_view:
            self.doubtful.update(x.untyped_storage() for x in _tensors(result))
        return result


class _Eager(Interpreter):
    def __init__(self, module: GraphModule, graph: Graph, corrector: _Corrector) -> None:
        super().__init__(module, graph=graph)
        self._corrector = corrector
        self.lost_copies: list[Node] = []

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if (
            node.target in (F.max_pool1d, torch.max_pool1d)
            and isinstance(result, torch.Tensor)
            and result.is_cpu
            and not result.requires_grad
        ):
            return result.new_empty(result.shape)  # eager has a kernel of its own, which it uses only on real tensors
        if name_of(node) in _MAY_COPY and node.args and isinstance(source := node.args[0], Node):
            captured = example_tensors(source) + example_tensors(node)
            copies = not _share_storage([self.env[source], result])
            if copies and _share_storage(captured) and result.untyped_storage() not in self._corrector.doubtful:
                self.lost_copies.append(node)
        return result


def _share_storage(tensors: Sequence[torch.Tensor]) -> bool:
    return len({x.untyped_storage() for x in tensors}) == 1


class Outcome(NamedTuple):
    placements: dict[int, Placement]  # by output position; those that only eager itself could tell are left out
    lost_copies: list[Node]  # these copy their first argument in eager, and return a view of it in capture


def eager_outcome(module: GraphModule, graph: Graph, inputs: Sequence[Any]) -> Outcome:
    corrector = _Corrector()
    eager = _Eager(module, graph, corrector)
    with shadow_run(inputs, corrector) as stand_ins:
        try:
            outputs = eager.run(*stand_ins)
        except NEEDS_DATA:
            outputs = ()
    given = {x.untyped_storage() for x in _tensors(stand_ins)}
    numbers: dict[torch.UntypedStorage, int] = {}
    placements = {}
    for position, x in enumerate(outputs):
        if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()) not in corrector.doubtful:
            number = numbers.setdefault(storage, len(numbers))
            placements[position] = Placement(layout_of(x), int(x.storage_offset()), number, storage in given)
    return Outcome(placements, eager.lost_copies)
