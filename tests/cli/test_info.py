import json

import pytest
import torch

from stridewise import codegen
from stridewise.bench import machine


def test_info_reports_this_installation(run):
    facts = json.loads(run("info", "--json").out)
    assert facts["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert facts["threads"] == torch.get_num_threads()
    assert facts["cache"] == str(codegen.cache_dir())
    assert "aten" in facts["engines"]
    assert facts["cache"] in run("info").out


def test_info_says_when_the_platform_has_no_kernels(run, monkeypatch):
    monkeypatch.setattr(codegen, "host_target", lambda: None)
    assert "everything runs on ATen" in run("info").out


def test_info_warns_when_threads_exceed_the_quota(run, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(machine, "usable_cpus", lambda: 16)
    monkeypatch.setattr(machine, "cpu_quota", lambda: 2.5)
    outcome = run("info")
    assert outcome.status == 0
    assert "quota of 2.5 CPUs" in outcome.err
    assert "OMP_NUM_THREADS=2" in outcome.err


@pytest.mark.parametrize(
    ("threads", "cpus", "quota", "warns"),
    [(2, 2, None, False), (4, 2, None, True), (2, 8, 2.0, False), (3, 8, 2.0, True), (1, 8, 0.5, False)],
)
def test_thread_warning(threads, cpus, quota, warns):
    assert (machine.thread_warning(threads, cpus, quota) is not None) == warns


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "200000 100000"}, 2.0),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_cpu_quota(tmp_path, groups, files, quota):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cpu_quota(tmp_path) == quota
