"""What torch puts around a backend: its registry, and runtime wrappers that most inference graphs can do without."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

_REAL = {torch.Tensor}, {torch.nn.Parameter}, {torch.Tensor, torch.nn.Parameter}


def register(name: str, backend: Callable[..., Any]) -> None:
    """Only for a registered backend does Dynamo drop its weak references to tensors, which `swap_tensors` forbids."""
    if name in torch.compiler.list_backends():
        torch._dynamo.lookup_backend(name)  # loads the entry point
    else:
        torch._dynamo.register_backend(backend, name=name)


def standing_for(compiled: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper`, made to look like a compiled function. Dynamo unwraps both, if it is compiled again."""
    functools.update_wrapper(wrapper, compiled)
    if getattr(compiled, "_torchdynamo_wrapper_id", None) == id(compiled):
        vars(wrapper)["_torchdynamo_wrapper_id"] = id(wrapper)
    return wrapper


def wrappers_are_idle(graph: GraphModule, kinds: Sequence[type]) -> bool:
    """Whether the inference graph now being compiled takes Dynamo's inputs and gives its outputs, just as they are.

    `kinds` are the types of Dynamo's example inputs. Otherwise the wrappers have work: writes to inputs, outputs that
    are views, tensor subclasses, merged inputs, effects, marks on dynamic sizes, or a change of grad mode.
    """
    context = TracingContext.try_get()
    m: Any = context and context.fw_metadata
    try:
        inputs = graph.graph.find_nodes(op="placeholder")
        outputs: Any = graph.graph.output_node().args[0]
        return (
            # Under DDP the examples are fake, and so is the first call, which the wrappers answer.
            set(kinds) - {torch.SymInt} in _REAL
            and len(inputs) == len(m.input_info) == len(kinds)
            and len(outputs) == len(m.output_info)
            and not any(info.mutates_data or info.mutates_metadata for info in m.input_info)
            and not (m.num_outputs_aliased or m.num_intermediate_bases or m.tokens or m.dynamic_outputs)
            and all(type(meta).__name__ == "PlainTensorMeta" for meta in m.subclass_fw_graph_out_meta)
            and m.grad_enabled_mutation is None
        )
    except AttributeError:  # a torch whose metadata we do not know
        return False


def bypassing(wrapped: Callable[..., Any], run: Callable[[tuple[Any, ...]], Any]) -> Callable[..., Any]:
    """Call `run` in place of `wrapped`, which is `run` inside idle wrappers, in the modes that they would set."""
    has_grad, has_autocast = torch.is_grad_enabled, torch._C._is_any_autocast_enabled

    def call(*arguments: Any) -> Any:
        if has_grad():
            return wrapped(*arguments)
        if has_autocast():  # the graph already has its casts
            with torch._C._DisableAutocast():
                return run(arguments)
        return run(arguments)

    return call
