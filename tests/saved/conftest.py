import pytest

import stridewise as sw


@pytest.fixture(scope="session")
def net():
    from tests.saved.harness import Net, seeded  # it needs torch, which some tests here do without

    return seeded(Net)


@pytest.fixture(scope="session")
def path(net, tmp_path_factory):
    """The net for this processor and batches of 1 and 4, with its C files beside it."""
    from tests.saved.harness import HERE, inputs_of_net

    if HERE is None:
        pytest.skip("no kernels on this platform")
    path = tmp_path_factory.mktemp("saved") / "net.stridewise"
    sw.export(net, inputs_of_net(2), path, batch_sizes=(1, 4), targets=HERE, threads=4, c_name="net")
    return path


@pytest.fixture(scope="session")
def model(path):
    return sw.load(path, threads=2)
