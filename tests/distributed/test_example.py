import argparse
import gzip
import importlib
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import on_ranks

EXAMPLES = str(Path(__file__).parents[2] / "examples")


def example(name):
    with mock.patch.object(sys, "path", [EXAMPLES, *sys.path]):
        return importlib.import_module(name)


def idx(array):
    return struct.pack(f">HBB{array.dim()}I", 0, 8, array.dim(), *array.shape) + array.numpy().tobytes()


@pytest.fixture
def data(tmp_path):
    torch.manual_seed(0)
    for prefix in ("train", "t10k"):
        images, labels = torch.randint(256, (48, 28, 28), dtype=torch.uint8), torch.arange(48, dtype=torch.uint8) % 10
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(labels))
    return tmp_path


def test_the_loader(data):
    load = example("fashion_mnist").load
    images, labels = load("test", data)
    assert images.shape == (48, 1, 28, 28) and labels[8:12].tolist() == [8, 9, 0, 1]
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        load("train", data / "nowhere")
    (data / "t10k-labels-idx1-ubyte").write_bytes(idx(labels.byte())[:-1])
    with pytest.raises(ValueError, match="should hold 48 bytes"):
        load("test", data)


@on_ranks(2)
def test_the_example_trains_and_resumes(data):
    checkpoint = data / "run.pt"
    for epochs in (1, 2):
        args = argparse.Namespace(
            data=data, dense=False, epochs=epochs, batch=8, lr=0.05, seed=0, checkpoint=checkpoint
        )
        example("dgc_fashion_mnist").train(args, torch.device("cpu"))
        dist.barrier()
        assert torch.load(checkpoint)["optimizer"]["param_groups"][0]["dgc"]["steps"] == 3 * epochs
