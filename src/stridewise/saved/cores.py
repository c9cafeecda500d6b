"""How many CPUs this process may use."""

from stridewise.system import default_threads as default_threads
from stridewise.system import host

usable_cpus = host.usable_cpus
