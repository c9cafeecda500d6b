"""A seeded subset of PyTorch's own samples and error inputs. `stridewise conform --pytorch` runs them all."""

import pytest
import torch

import stridewise as sw
from stridewise.testing import check
from tests.testing.sweeps import a_third_quick

pytest.importorskip("expecttest")
from stridewise.testing.pytorch import CHECKS, pytorch_db

FAMILY = [info for info in pytorch_db if info.name.partition(".")[0] in sw.functional.__all__]
REST = [info for info in pytorch_db if info not in FAMILY]


def assert_conforms(info, **options):
    report = check(info, checks=CHECKS, layouts="given", **options)
    assert any(result.cases for result in report.results)
    assert not report.failures, str(report)


@pytest.mark.parametrize(
    "info", a_third_quick(info for info in FAMILY if not info.op.captured), ids=lambda info: info.name
)
def test_functional(info):
    assert_conforms(info, limit=2)


@pytest.mark.parametrize(
    ("turn", "info"), a_third_quick(enumerate([*(info for info in FAMILY if info.op.captured), *REST[::2]])), ids=str
)
def test_backend(turn, info):
    dtypes = info.dtypes_on("cpu")
    assert_conforms(info, dtypes=dtypes[turn % len(dtypes)], limit=1)


@pytest.mark.slow
@pytest.mark.parametrize("info", pytorch_db, ids=lambda info: info.name)
def test_all_samples(info):
    assert_conforms(info)


def test_every_function_that_torch_describes_is_covered():
    covered = {info.name.partition(".")[0] for info in FAMILY}
    assert set(sw.functional.__all__) - covered == {"fused_conv", "weight_norm"}


def test_importing_the_samples_leaves_torch_configurable():
    assert not torch.backends.flags_frozen()
