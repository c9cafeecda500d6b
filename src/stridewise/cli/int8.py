from stridewise.bench.models.int8 import *  # noqa: F403
