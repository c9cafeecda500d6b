"""What `aot_compile` stored when the backend's modules had other names."""

import subprocess
import sys

import pytest

from tests.engines.harness import needs_kernels
from tests.released.cases import DATA

# In a new process, as a user's would be: nothing of stridewise is imported until the file asks for it.
LOAD = """
import sys, torch
from torch._dynamo.package import SystemInfo
SystemInfo.check_compatibility = lambda *_: None  # torch would insist on the very build that wrote the file
with open(sys.argv[1], "rb") as file:
    layer = torch.compiler.load_compiled_function(file)
torch.manual_seed(0)
x, weight = torch.randn(2, 3, 8, 9), torch.randn(4, 3, 1, 1)
for _ in range(2):
    weight.data.neg_()
    with torch.profiler.profile() as profile:
        y = layer(x, weight)
    torch.testing.assert_close(y, torch.conv2d(x, weight).relu())
assert "aten::convolution" not in {event.name for event in profile.events()}
"""


@needs_kernels
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the file holds Python 3.11's bytecode")
def test_it_opens_and_runs_on_our_kernels():
    subprocess.run([sys.executable, "-c", LOAD, DATA / "45234f4/layer.aot"], check=True)
