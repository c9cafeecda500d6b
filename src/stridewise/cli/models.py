from stridewise.bench.models.loading import *  # noqa: F403
