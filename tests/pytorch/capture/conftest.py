import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_capture():
    torch.compiler.reset()
    torch.manual_seed(0)
