"""The private parts of torch, Triton and cudnn-frontend that a launch needs.

The public ways to the current stream and into a cuDNN plan build Python objects at every call. A model makes hundreds
of launches in the few milliseconds that a GPU needs to run them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

CUDNN_FRONTEND = "1.35"  # the series whose private parts `cudnn_executor` knows


def current_stream(index: int | None) -> int:
    """The `cudaStream_t` that torch is using on a card."""
    return torch._C._cuda_getCurrentRawStream(index)  # type: ignore[arg-type]


def on_device(index: int, function: Callable[[Any], None]) -> Callable[[Any], None]:
    """The function, run with a card as the current one."""

    def run(argument: Any) -> None:
        if torch._C._cuda_getDevice() == index:
            function(argument)
        else:
            with torch.cuda.device(index):
                function(argument)

    return run


def clear_cublas_workspaces() -> None:
    """Have the next product on each stream allocate a new workspace, as torch's own CUDA graph trees do."""
    torch._C._cuda_clearCublasWorkspaces()


def cudnn_executor(graph: Any) -> Callable[[dict[int, int], int, Any], None]:
    """`execute(addresses by uid, workspace address, handle)` for the only plan of a `cudnn.pygraph`."""
    execute, (plan,) = graph._lowered_graph._execute_plan_at_index, graph.plans
    return lambda addresses, workspace, handle: execute(addresses, workspace, plan.cpp_index, handle.backend_handle)


def interpreted_reductions() -> dict[str, Any]:
    """`tl.sum` and `tl.max`, which the interpreter can call only if it was switched on before Triton was imported."""
    import triton.language as tl

    def reduce(combine: Any, block: Any, axis: int, keep_dims: bool) -> Any:
        return tl.reduce(block, axis, combine, keep_dims=keep_dims)

    combiners = {"block_sum": tl.standard._sum_combine, "block_max": tl.standard._elementwise_max}
    return {name: functools.partial(reduce, combine) for name, combine in combiners.items()}
