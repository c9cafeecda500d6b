"""Calling a loaded model."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.codegen import compile_count
from stridewise.saved import code
from stridewise.saved.embedded import processor
from stridewise.saved.format import SavedFile
from stridewise.system import host, linux
from tests.saved.harness import HERE, assert_close, eager, inputs_of_net, noise

TAKES = r"takes 'image' float32\[N, 32, 24, 24\], 'label' int64\[N\]"


@pytest.mark.parametrize("batch", [0, 1, 3, 4, 7, 9])
def test_any_batch_is_served_in_pieces(net, model, batch):
    inputs = inputs_of_net(batch)
    assert_close(model(*inputs), eager(net, *inputs))


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_any_number_of_threads_gives_the_same_bits_and_compiles_nothing(path, model, threads):
    before, inputs = compile_count(), inputs_of_net(5)
    assert_close(sw.load(path, threads)(*inputs), model(*inputs), tolerance=0)
    assert compile_count() == before


def test_the_ports_are_described(model):
    assert model.inputs == (
        ("image", np.float32, ((1, 32, 24, 24), (4, 32, 24, 24))),
        ("label", np.int64, ((1,), (4,))),
    )
    assert [port.name for port in model.outputs] == ["features", "logits"]
    assert model.outputs[1].shapes == ((1, 3), (4, 3))
    assert (model.batch_sizes, model.target, model.threads) == ((1, 4), HERE, 2)


def misaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, axis=-1)[..., ::2],
        lambda x: x.astype(x.dtype.newbyteorder()),
        misaligned,
        lambda x: torch.complex(*[torch.tensor(-x)] * 2).conj().imag if x.dtype == np.float32 else x,
        lambda x: torch.tensor(x, requires_grad=x.dtype == np.float32),
        lambda x: torch.from_numpy(np.asfortranarray(x)),
    ],
)
def test_inputs_may_lie_in_memory_in_any_way(model, form):
    inputs = inputs_of_net(2)
    assert_close(model(*map(form, inputs)), model(*inputs), tolerance=0)


def test_inputs_go_by_name_too(model):
    image, label = inputs_of_net(2)
    for got in (model(image, label=label), model(label=label, image=image)):
        assert_close(got, model(image, label), tolerance=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x, n: f(x), "nothing for 'label'"),
        (lambda f, x, n: f(x, n, n), "got 3 inputs"),
        (lambda f, x, n: f(x, labels=n), "no input 'labels'"),
        (lambda f, x, n: f(x, image=x), "'image' twice"),
        (lambda f, x, n: f(x.astype(float), n), "'image' is float64"),
        (lambda f, x, n: f(torch.tensor(x).bfloat16(), n), "cannot read input 'image'"),
        (lambda f, x, n: f(x, n.tolist()), "is a list"),
        (lambda f, x, n: f(x[..., 1:], n), r"no program for \[2, 32, 24, 23\], \[2\]"),
        (lambda f, x, n: f(x, n[:1]), "no program for"),
        (lambda f, x, n: f(x[0], n[0]), "no program for"),
    ],
)
def test_a_wrong_input_is_told_what_the_model_takes(model, call, message):
    with pytest.raises(sw.Error, match=f"{message}.*{TAKES}"):
        call(model, *inputs_of_net(2))


@pytest.mark.parametrize("index", [5, -1, 1 << 40])
def test_an_index_outside_its_table_raises_and_leaves_the_model_usable(net, model, index):
    image, label = inputs_of_net(5)
    with pytest.raises(IndexError, match="index out of range"):
        model(image, np.where(label == 2, index, label))
    assert_close(model(image, label), eager(net, image, label))


def with_non_finite(batch):
    image, label = inputs_of_net(batch)
    image[0, 1, 5, 5], image[-1, 3, 17, 9] = np.nan, np.inf
    return image, label


def test_nan_and_infinity_land_where_eager_puts_them(net, path):
    with SavedFile(str(path)) as file:
        assert all("winograd" in str(plan) for plan in json.loads(file.part("steps"))[HERE][0])
    model, inputs = sw.load(path), with_non_finite(5)
    with ThreadPoolExecutor(4) as callers:  # the spare weights are made by whoever needs them first
        for got in callers.map(lambda _: model(*inputs), range(4)):
            assert_close(got[0], eager(net, *inputs)[:1])


def test_a_file_may_be_replaced_or_removed_while_it_is_in_use(net, path, tmp_path):
    model = sw.load(shutil.copy(path, tmp_path))
    os.remove(model.path)
    assert_close(model(*with_non_finite(1))[0], eager(net, *with_non_finite(1))[:1])


def test_outputs_belong_to_the_caller(path):
    model = sw.load(path)
    first = model(*inputs_of_net(1))
    copies = [y.copy() for y in first]
    model(*inputs_of_net(1, seed=1))
    del model
    assert all(y.flags.owndata and y.flags.writeable for y in first)
    assert_close(first, copies, tolerance=0)


def test_calls_may_overlap(model):
    cases = [inputs_of_net(1 + seed % 6, seed) for seed in range(12)]
    expected = [model(*inputs) for inputs in cases]
    with ThreadPoolExecutor(6) as callers:
        for got, wanted in zip(callers.map(lambda inputs: model(*inputs), cases * 10), expected * 10, strict=True):
            assert_close(got, wanted, tolerance=0)


def test_a_pickled_model_loads_its_file(model):
    inputs = noise(1, 32, 24, 24), np.array([3])
    assert_close(pickle.loads(pickle.dumps(model))(*inputs), model(*inputs), tolerance=0)


@pytest.mark.parametrize("threads", [0, -1, 2000, 1.5, True, "2"])
def test_a_wrong_thread_count_is_refused(path, threads):
    with pytest.raises(sw.Error, match="threads must be"):
        sw.load(path, threads)


@pytest.mark.parametrize(("cpus", "quota", "threads"), [(8, None, 8), (8, 2.5, 2), (8, 0.5, 1), (2, 16, 2)])
def test_the_threads_fit_the_affinity_mask_and_the_quota(path, monkeypatch, cpus, quota, threads):
    monkeypatch.setattr(host, "physical_cores", lambda: cpus)
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    assert sw.load(path).threads == threads


def test_two_cpus_of_one_core_count_once(tmp_path, monkeypatch):
    for cpu, siblings in {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}.items():
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(siblings)
    for cpus, count in (({0, 1, 2, 3}, 2), ({0, 2}, 1), ({2, 3}, 2), ({0, 2, 8, 9}, 3)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cpus=cpus: cpus)
        assert linux.physical_cores(tmp_path) == count


@pytest.mark.skipif(host.machine() != "x86_64", reason="needs x86's CPUID")
@pytest.mark.parametrize(
    ("vendor", "targets", "expected"),
    [
        (b"Auth", ["avx2", "avx512-vnni", "avx512-bf16"], "avx512-bf16"),
        (b"Genu", ["avx2", "avx512-vnni", "avx512-bf16"], "avx512-vnni"),
        (b"Genu", ["avx2", "avx512-bf16"], "avx512-bf16"),
    ],
)
def test_intels_slow_bfloat16_dot_product_is_passed_over(vendor, targets, expected, tmp_path, monkeypatch):
    # Stand-ins that report every feature, and in leaf 0 this vendor.
    cpuid = bytes.fromhex(f"c702ffffff7f c74204ffffffff 48c74208ffffffff 85ff 7507 c74204{vendor.hex()} c3")
    monkeypatch.setattr(processor, "X86_CODE", {"cpuid": cpuid, "xgetbv": bytes.fromhex("b8ff000000 c3")})
    monkeypatch.delenv("STRIDEWISE_TARGET", raising=False)
    sw.export(torch.nn.ReLU(), (torch.ones(3),), tmp_path / "relu.stridewise", targets=targets)
    assert code._for_this_processor(SavedFile(str(tmp_path / "relu.stridewise")))[2] == expected
