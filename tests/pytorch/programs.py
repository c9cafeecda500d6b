"""Short random programs over one image batch, and a comparison of what two runs of a program return."""

import torch
import torch.nn.functional as F

from tests.layout.cases import Maker

# Each step maps a tensor of rank 4 to another. `w` makes a constant of a given shape.
STEPS = [
    "F.conv2d(x, w(3, x.shape[1], 1, 1))",
    "F.conv2d(x, w(1, x.shape[1], 3, 3), padding=1)",
    "F.conv2d(x, w(2, x.shape[1], 3, 3).to(memory_format=torch.channels_last), padding=1)",
    "F.conv1d(x.flatten(2), w(2, x.shape[1], 1)).unsqueeze(2)",
    "F.conv3d(x.unsqueeze(2), w(2, x.shape[1], 1, 1, 1)).squeeze(2)",
    "F.conv_transpose2d(x, w(x.shape[1], 2, 2, 2), stride=2)",
    "F.batch_norm(x, w(x.shape[1]), w(x.shape[1]).abs() + 1)",
    "F.group_norm(torch.cat([x, x * 3 + 1], 1), 1)",
    "F.layer_norm(x, x.shape[-1:], eps=0.1)",
    "F.linear(x, w(3, x.shape[3]), w(3))",
    "x @ w(x.shape[3], 2)",
    "F.max_pool2d(x, 3, 1, 1)",
    "F.max_pool1d(x[:, :, 0], 1)[:, :, None]",
    "F.avg_pool2d(x, 2, ceil_mode=True)",
    "F.adaptive_avg_pool2d(x, 1)",
    "F.adaptive_avg_pool2d(x, 2)",
    "F.interpolate(x, scale_factor=2)",
    "F.interpolate(x, size=(3, 2), mode='bilinear')",
    "F.pad(x, (1, 0, 0, 1))",
    "F.pad(x, (1, 1, 1, 1), mode='replicate')",
    "F.dropout(x, 0.5, training=False)",
    "F.logsigmoid(x)",
    "F.relu6(x)",
    "F.prelu(x, w(1))",
    "x.relu()",
    "x.clone().relu_()",
    "(x * 2).add_(w(*x.shape))",
    "x + 1",
    "x * x.mean((2, 3), keepdim=True)",
    "torch.copysign(x, w(*x.shape))",
    "x.softmax(1)",
    "torch.cat([x, x.tanh()], 1)",
    "x.contiguous()",
    "x.contiguous()",
    "x.contiguous(memory_format=torch.channels_last)",
    "x.to(memory_format=torch.channels_last)",
    "x.clone()",
    "x.double().float()",
    "x.reshape(x.shape[0], -1, 1, x.shape[3])",
    "x.flatten(1)[:, :, None, None]",
    "x.permute(0, 3, 1, 2)",
    "x.transpose(2, 3)",
    "x[:, -1:]",
    "x[..., ::2]",
    "x[:1].expand(2, -1, -1, -1)",
]


def constant(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 7 - 2.5).reshape(shape) / 4


def random_program(seed):
    """A function of one tensor that returns one to three of its intermediate values, its source, and an input."""
    make = Maker(seed)
    steps = make.choices(STEPS, k=make.randint(1, 5))
    returned = [*make.choices(range(len(steps)), k=make.choice([0, 0, 1, 2])), len(steps) - 1]
    lines = [f"x = y{i} = {step}" for i, step in enumerate(steps)] + [f"return {''.join(f'y{i}, ' for i in returned)}"]
    source, scope = "\n    ".join(["def program(x):", *lines]), {"torch": torch, "F": F, "w": constant}
    exec(source, scope)
    x = make.tensor([make.size(0) for _ in range(4)])
    torch.empty(0).set_(x.untyped_storage()).normal_(generator=torch.Generator().manual_seed(seed))
    return scope["program"], source, x


def sharing(tensors):
    """For each tensor, the first one that it shares memory with."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [next(i for i, other in enumerate(storages) if other is storage) for storage in storages]


def assert_like_eager(actual, expected, inputs=(), tolerance=1e-4):
    """Equal values, dtypes and strides, and the same sharing of memory among outputs and inputs."""
    actual, expected = ([x] if isinstance(x, torch.Tensor) else list(x) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    assert sharing([*inputs, *actual]) == sharing([*inputs, *expected])
