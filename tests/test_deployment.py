"""A cache that was filled as the manual says leaves a server nothing to compile."""

import json
import os
import shutil
import subprocess
import sys

from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
SERVER = """
import json, sys, torch, stridewise as sw
from stridewise.codegen import compile_count
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval()
fast, x = sw.compile(model), torch.randn(1, 3, 8, 8)
sw.warmup(fast, x)
counts = [compile_count()]
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
print(json.dumps([*counts, compile_count()]))
"""


def serve(cache):
    """How many kernels were compiled after the warm-up, and after a request."""
    environment = os.environ | {"STRIDEWISE_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.check_output([sys.executable, "-c", SERVER], env=environment))


def test_a_warm_up_compiles_everything_and_its_cache_can_be_moved(tmp_path):
    warmed, served = serve(tmp_path / "built")
    assert served == warmed > 0
    assert serve(shutil.move(tmp_path / "built", tmp_path / "shipped")) == [0, 0]
