"""Indexing by tensors."""

import torch

from stridewise.layout import Layout, broadcast_shapes, elementwise, expand, preserve, reshape
from stridewise.pytorch.eager_layout.table import Call, all_contiguous, converted, rule

rule("embedding embedding_dense_backward gather index_add scatter_add tril triu")(all_contiguous)


@rule("index_put")
def _index_put(call: Call) -> Layout:
    return preserve(call[0].layout)


@rule("index.Tensor")
def _index(call: Call) -> Layout | list[Layout]:
    """One elementwise pass over the input, with strides of 0 where it is indexed, and the indices."""
    x, given = call[0].layout, {dim: index for dim, index in enumerate(call[1]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return all_contiguous(call)
    dims = list(given)
    common = broadcast_shapes(*(index.layout.shape for index in given.values()))
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    others = [stride for dim, stride in enumerate(x.strides) if dim not in given]
    source = Layout(call.shape, (*others[:place], *[0] * len(common), *others[place:]))
    spaced = (*[1] * place, *common, *[1] * (len(others) - place))
    indices = [index._replace(layout=expand(index.layout, common)) for index in given.values()]
    return elementwise(source, *(reshape(converted(index, torch.int64), spaced) for index in indices))
