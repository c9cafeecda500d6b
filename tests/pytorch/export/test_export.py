"""What can be exported, and what is said of the rest."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import stridewise as sw
from stridewise.codegen import TARGETS
from stridewise.codegen.target import host_machine
from stridewise.engines import registered
from stridewise.saved.format import SavedFile
from tests.engines.harness import needs_kernels
from tests.saved.harness import HERE, assert_close, eager, noise, saved, seeded

pytestmark = needs_kernels


def small():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*layers)


def steps_of(model):
    with SavedFile(model.path) as file:
        return json.loads(file.part("steps"))[model.target][0][0]["steps"]


def test_several_shapes_and_batch_sizes_share_the_weights(tmp_path):
    net = seeded(small)
    model = saved(tmp_path, net, [(noise(1, 3, 8, 8),), (torch.randn(5, 3, 6, 9),)], batch_sizes=(4, 2))
    assert model.inputs[0].shapes == ((2, 3, 8, 8), (4, 3, 8, 8), (2, 3, 6, 9), (4, 3, 6, 9))
    for shape in ((1, 3, 8, 8), (7, 3, 8, 8), (7, 3, 6, 9)):
        assert_close(model(noise(*shape)), eager(net, noise(*shape)))
    with SavedFile(model.path) as file:
        assert sum(name.startswith("weight.") for name in file.tensors) == 6


def test_every_target_that_this_processor_has_is_right(tmp_path, monkeypatch):
    monkeypatch.delenv("STRIDEWISE_TARGET", raising=False)
    net, x = seeded(small), noise(1, 3, 8, 8)
    usable = [name for name, target in TARGETS.items() if target.machine.features <= host_machine().features]
    assert saved(tmp_path, net, (x,), targets=None).target == usable[-1]
    for name in usable:
        monkeypatch.setenv("STRIDEWISE_TARGET", name)
        model = sw.load(tmp_path / "net.stridewise")
        assert model.target == name
        assert_close(model(x), eager(net, x))


def test_a_process_that_can_run_no_kernel_still_exports(tmp_path, monkeypatch):
    net, x = seeded(small), noise(1, 3, 8, 8)
    with monkeypatch.context() as patch:
        patch.setenv("STRIDEWISE_TARGET", "none")
        sw.export(net, (x,), tmp_path / "net", targets=HERE)
    assert_close(sw.load(tmp_path / "net")(x), eager(net, x))


def test_a_program_and_its_file_need_no_example(tmp_path):
    net, x = seeded(small), noise(2, 3, 8, 8)
    program = torch.export.export(net, (torch.tensor(x),))
    torch.export.save(program, tmp_path / "net.pt2")
    for source in (program, program.run_decompositions(), tmp_path / "net.pt2"):
        assert_close(saved(tmp_path, source, None)(x), eager(net, x))
    with pytest.raises(sw.Error, match=r"does not take these inputs.*2, 3, 8, 8.*not.*4, 3, 8, 8"):
        saved(tmp_path, program, None, batch_sizes=[4])
    with pytest.raises(sw.Error, match=r"is float64; the model takes 'input' float32\[2, 3, 8, 8\]"):
        saved(tmp_path, program, (x.astype(float),))


def test_a_program_with_open_sizes_is_saved_for_those_that_are_asked_for(tmp_path):
    net, x = seeded(small), noise(7, 3, 8, 8)
    program = torch.export.export(net, (torch.tensor(x),), dynamic_shapes=[{0: Dim("batch", max=8)}])
    assert_close(saved(tmp_path, program, None, batch_sizes=(1, 4))(x), eager(net, x))
    assert_close(saved(tmp_path, program, None)(x), eager(net, x))
    with pytest.raises(sw.Error, match="does not take these inputs"):
        saved(tmp_path, program, (noise(9, 3, 8, 8),))


class Pair(NamedTuple):
    total: torch.Tensor
    parts: list


def test_names_come_from_the_signature_and_from_the_result(tmp_path):
    def function(X, mask=None, scale=1.0):
        return Pair(X * scale + mask, [X, None, mask])

    x = noise(3)
    model = saved(tmp_path, function, {"scale": 2.0, "mask": x, "X": x})  # one array, but two inputs
    assert [port.name for port in model.inputs] == ["mask", "X"]
    assert [port.name for port in model.outputs] == ["total", "parts_0", "parts_2"]
    assert_close(model(X=x, mask=x * 3), [x * 5, x, x * 3])
    assert_close(model(x * 3, x), [x * 5, x, x * 3])


def test_examples_may_name_their_inputs_in_any_order(tmp_path):
    a, b = noise(3), noise(3, seed=1)
    model = saved(
        tmp_path, lambda left, right: left - right, [{"right": b, "left": a}, {"left": a[:2], "right": b[:2]}]
    )
    assert_close(model(left=a[:2], right=b[:2]), [(a - b)[:2]])
    assert_close(model(b, a), [a - b])


def written_into(x):
    y = x.new_empty(x.shape)
    y[:, :2], y[:, 2:] = x[:, 2:] * 2, x[:, :2]
    y[0] += 1
    return y


def assigned_by_mask(x):
    y = x.clone()
    y[x < 0], y[x[:, :, 0] > 0] = 7, x[0, 0, 0]
    return y


TABLE = torch.tensor(noise(4, 6))
FUNCTIONS = {
    "views alone": lambda x: (x, x.transpose(1, 2), x[:, 1], x[..., ::2], x[:, :1].expand(-1, 5, -1)),
    "constants": lambda x: (TABLE, TABLE.t() * 2, torch.full((2,), 3), x[:, :0]),
    "factories": lambda x: x * torch.arange(6) + torch.linspace(0, 1, 6) + x.new_ones(4, 1) + torch.eye(4, 6),
    "constants with no kernel": lambda x: x[..., TABLE[0].argsort()] + TABLE.sort().values.lgamma() + TABLE.atan(),
    "a number from a constant": lambda x: x * TABLE.max().item(),
    "in place": lambda x: x.mul_(2).relu_() + 1,
    "assignments": written_into,
    "operators with parts": lambda x: (x.lerp(x.flip(0), 0.3), F.logsigmoid(x), x.nan_to_num()),
    "views with no rule": lambda x: (x.unfold(2, 3, 2) + 1, x.exp().mT.diagonal(1), x[1].as_strided((3, 2), (5, 1))),
    "strides over parts": lambda x: (x * 2).split(1)[1].as_strided((3, 2), (2, 7), 3),
    "assignments by mask": assigned_by_mask,
    "positions of extremes": lambda x: (
        *(x.round().argmax(1), x.argmin(-1, True), x.argmax(), x.argmin(keepdim=True), x[0, 0, 0].argmax(0)),
        *(x.sqrt().argmax(2), x.int().argmin(0), *x.max(1), *x.min(0, True)),
    ),
    "resizing": lambda x: F.pad(F.interpolate(x[None], scale_factor=1.5, mode="bilinear"), (1, 2, 0, 1), "circular"),
    "other dtypes": lambda x: (x > 0, x.half(), x.double().sum(), (x * 9).to(torch.int32)),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_models_hold_besides_layers(tmp_path, name):
    x = noise(2, 4, 6)
    assert_close(saved(tmp_path, FUNCTIONS[name], (x,))(x), eager(FUNCTIONS[name], x))
    np.testing.assert_array_equal(x, noise(2, 4, 6))


def test_a_transformer_layer_with_a_mask(tmp_path):
    layer = seeded(lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    x, hidden = noise(3, 5, 16), np.arange(5) > np.array([[4], [2], [3]])
    model = saved(tmp_path, layer, {"src": x, "src_key_padding_mask": hidden}, batch_sizes=[2])
    assert_close(model(x, hidden), eager(lambda x, hidden: layer(x, src_key_padding_mask=hidden), x, hidden))


def test_bfloat16_comes_and_goes_as_float32(tmp_path):
    net, x = seeded(small).bfloat16(), torch.tensor(noise(1, 3, 8, 8)).bfloat16()
    model = saved(tmp_path, net, (x,))
    assert_close(model(x), eager(lambda: net(x)), tolerance=1e-2)
    assert_close(model(x.float().numpy()), [model(x)], tolerance=0)
    assert_close(model(x), [torch.tensor(model(x)).bfloat16().float().numpy()], tolerance=0)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_is_kept(tmp_path, inside):
    net, x = seeded(small), noise(1, 3, 8, 8)
    cast = torch.autocast("cpu", torch.bfloat16)(net.forward)
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        model = saved(tmp_path, cast if inside else net, (x,))
    assert any("conv" in step["problem"] and "bfloat16" in step["problem"] for step in steps_of(model))
    assert_close(model(x), eager(cast, x), tolerance=1e-2)


def test_int8_runs_in_integers(tmp_path):
    pytest.importorskip("torchao")
    from stridewise.bench.models.int8 import quantize

    x = noise(3, 3, 8, 8)
    net = quantize(seeded(small), [(torch.tensor(x),)], any_size=True)
    model = saved(tmp_path, net, (x,), batch_sizes=[2])
    assert any(step["problem"].startswith("conv_fprop(uint8") for step in steps_of(model))
    assert_close(model(x), eager(net, x), tolerance=1e-2)


def test_the_mode_and_the_format_of_the_model_do_not_matter(tmp_path):
    x = noise(1, 3, 8, 8)
    with torch.inference_mode():
        net = seeded(small).to(memory_format=torch.channels_last)
        model = saved(tmp_path, sw.compile(net), torch.tensor(x).to(memory_format=torch.channels_last))
        assert_close(model(x), eager(net, x))


def test_tuned_choices_are_used(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    net, x = seeded(lambda: nn.Conv2d(8, 8, 1)), torch.randn(1, 8, 4, 4)
    with torch.no_grad():
        (tuned,) = sw.explain(net, x, policy=sw.Policy(tune=True, benchmark_limit=2)).steps
    (step,) = steps_of(saved(tmp_path, net, (x,)))
    assert step["source"] == "cache"
    assert tuned.engine == "aten" or (step["engine"], step["knobs"]) == (tuned.engine, tuned.knobs)


class Ranked(nn.Module):
    def forward(self, x):
        return x.cummax(0).values


def test_every_operator_with_no_kernel_is_named_with_its_places(tmp_path):
    net = nn.Sequential(Ranked(), nn.Sequential(nn.ReLU(), Ranked()), nn.Dropout())
    old = Path(saved(tmp_path, torch.relu, (noise(4),)).path).read_bytes()
    with pytest.raises(sw.NoPlanError) as caught:
        saved(tmp_path, net, (noise(4),))
    _, first, *places, second, place = str(caught.value).splitlines()
    assert "aten.cummax" in first
    assert [line.split()[1] for line in (*places, place)] == ["0", "1.1", "2"]
    assert all("test_export.py:" in line for line in places)
    assert "eval() mode" in second
    assert (tmp_path / "net.stridewise").read_bytes() == old


def test_steps_that_the_policy_leaves_without_an_engine_are_all_named(tmp_path):
    policy = sw.Policy(exclude_engines=[engine.name for engine in registered() if engine.name != "aten"])
    with pytest.raises(sw.NoPlanError, match=r"(?s)exp, step 1: .*the policy excludes.*sum, step 2"):
        saved(tmp_path, lambda x: (y := x.exp(), y.sum()), (noise(4),), policy=policy)


X = noise(2, 3, 8, 8)


@pytest.mark.parametrize(
    ("source", "example", "options", "message"),
    [
        (small(), (X,), {}, r"writes to 1\..*eval\(\) mode"),
        (small().eval().to("meta"), (X,), {}, "cannot capture|move the model to the CPU"),
        (small().eval(), (X[:, :2],), {}, "cannot capture the model"),
        (lambda x: x if x.sum() > 0 else -x, (X,), {}, "cannot capture the model"),
        (lambda x: x.cummax(0).values, (X,), {}, "cannot fall back on ATen"),
        (lambda x: (x, 3), (X,), {}, "output 'output_1' is not a tensor"),
        (lambda x: None, (X,), {}, "needs an output"),
        (lambda x: x.sum(0), (X,), {"batch_sizes": (3, 4)}, r"batch of 4, output 'output' is \[3, 8, 8\]"),
        (lambda x, y: x, (X, X[0]), {"batch_sizes": [2]}, "agree in dimension 0"),
        (torch.relu, (X.astype(np.complex64),), {}, "complex64"),
        (torch.relu, (np.array(["a"]),), {}, "array of <U1"),
        (torch.relu, [(X,), (X[0].astype(float),)], {}, "differ only in shapes"),
        (torch.mul, [(X, 2), (X, 3)], {}, "could not choose"),
        (torch.relu, None, {}, "example_inputs must be"),
        (torch.relu, [X], {}, "example_inputs must be"),
        (torch.relu, [(X,)] * 257, {}, "the limit is 256"),
        (torch.relu, (X,), {"batch_sizes": (0, 1)}, "positive"),
        (torch.relu, (X,), {"batch_sizes": (1.5,)}, "integers"),
        (torch.relu, (X,), {"targets": ["sse2"]}, "must be among avx2"),
        (torch.relu, (X,), {"policy": {}}, "must be a Policy"),
        (torch.relu, (X,), {"c_name": "a b"}, "C name"),
        (3, (X,), {}, "expected a module"),
        ("net.pt", None, {}, "a .pt2 or an .onnx file"),
        ("missing.pt2", None, {}, "cannot read missing.pt2"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, source, example, options, message):
    with pytest.raises(sw.Error, match=message):
        saved(tmp_path, source, example, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message"), [("no/net", "there is no folder"), ("", "not a regular file"), ("net.pt2", "name of a source")]
)
def test_a_wrong_path_is_found_before_any_work(tmp_path, name, message):
    with pytest.raises(sw.Error, match=message):
        sw.export(lambda x: pytest.fail("it was traced"), (X,), tmp_path / name, targets=HERE)
