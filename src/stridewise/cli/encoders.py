from stridewise.bench.models.encoders import *  # noqa: F403
