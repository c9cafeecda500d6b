"""Deep Gradient Compression (Lin et al., arXiv 1712.01887) on `torch.distributed`."""

from stridewise import compat as _compat  # noqa: F401 (it says so if torch is missing)
from stridewise.distributed.hook import DGCState, dgc_hook
from stridewise.distributed.load_planner import DGCLoadPlanner
from stridewise.distributed.operator import dgc, dgc_decode
from stridewise.distributed.optimizer import DGCMomentum
from stridewise.distributed.packet import Packet
from stridewise.distributed.transport import Traffic

__all__ = ["DGCLoadPlanner", "DGCMomentum", "DGCState", "Packet", "Traffic", "dgc", "dgc_decode", "dgc_hook"]
