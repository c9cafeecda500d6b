import pytest

import stridewise as sw
from tests.saved.harness import HERE, Net, inputs_of_net, seeded


@pytest.fixture(scope="session")
def net():
    return seeded(Net)


@pytest.fixture(scope="session")
def path(net, tmp_path_factory):
    """The net for this processor and batches of 1 and 4, with its C files beside it."""
    if HERE is None:
        pytest.skip("no kernels on this platform")
    path = tmp_path_factory.mktemp("saved") / "net.stridewise"
    sw.export(net, inputs_of_net(2), path, batch_sizes=(1, 4), targets=HERE, threads=4, c_name="net")
    return path


@pytest.fixture(scope="session")
def model(path):
    return sw.load(path, threads=2)
