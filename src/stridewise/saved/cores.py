"""How many CPUs this process may use, and of what kind."""

from stridewise.system import default_threads as default_threads
from stridewise.system import host

instruction_sets = host.instruction_sets
