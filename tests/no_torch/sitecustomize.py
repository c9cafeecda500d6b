"""On PYTHONPATH, this makes `import torch` fail in every new process, as where it is not installed."""

import sys

sys.modules["torch"] = None
