import pytest
import torch
from torch import nn

from stridewise.bench.models.images import top_five
from stridewise.bench.models.loading import ModelSpec, load_model, randomize_norms, tensors_in
from stridewise.cli.options import sample_shape
from stridewise.errors import ArgumentError


def test_loading_is_seeded_and_leaves_the_generator_alone():
    spec = ModelSpec("sample_models:classifier", batch=2, shape=(3, 8, 9))
    first, (x,) = load_model(spec)
    torch.manual_seed(5)
    state = torch.get_rng_state()
    second, (y,) = load_model(spec)
    assert torch.equal(state, torch.get_rng_state())
    assert x.shape == (2, 3, 8, 9)
    assert torch.equal(first(x), second(y))


def test_dtype_and_format_reach_the_weights_and_the_input():
    model, (x,) = load_model(ModelSpec("sample_models:classifier", dtype="bfloat16", channels_last=True))
    plain, (y,) = load_model(ModelSpec("sample_models:classifier"))
    for tensor, original in ((x, y), (model[0].weight, plain[0].weight)):
        torch.testing.assert_close(tensor, original.bfloat16(), rtol=0, atol=0)
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("batch", "rows"), [(None, [0, 1]), (1, [0]), (5, [0, 1, 0, 1, 0])])
def test_example_inputs_follow_the_batch(batch, rows):
    _, examples = load_model(ModelSpec("sample_models:pair"))
    _, inputs = load_model(ModelSpec("sample_models:pair", batch))
    assert [x.shape for x in inputs] == [(len(rows), 4, 5, 5)] * 2
    torch.testing.assert_close(inputs, [x[rows] for x in examples], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "size"), [("torchvision.models:resnet18", 224), ("timm/test_resnet", 160)])
def test_library_models_load_with_no_branch_hidden(name, size):
    pytest.importorskip("timm")
    model, (x,) = load_model(ModelSpec(name))
    assert x.shape == (1, 3, size, size)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    assert norms
    assert all(norm.weight.min() >= 0.5 and norm.running_var.std() > 0 for norm in norms)


def test_the_output_of_a_deep_random_model_depends_on_its_input():
    model, (x,) = load_model(ModelSpec("sample_models:deep", batch=2, shape=(3, 4, 4)))
    first, second = model(x)
    assert first.dist(second) > 0.01 * first.norm()
    assert not any(module._forward_pre_hooks for module in model)


def test_layer_scales_are_randomised_and_trained_values_kept():
    model = nn.LayerNorm(16)
    model.gamma = nn.Parameter(torch.full((16, 1, 1), 1e-6))
    model.weight.data = torch.arange(16.0)
    randomize_norms(model)
    assert model.gamma.min() >= 0.5
    assert model.bias.std() > 0
    assert torch.equal(model.weight, torch.arange(16.0))


def test_pretrained_weights_are_not_randomised():
    model, _ = load_model(ModelSpec("sample_models:classifier", pretrained=True))
    assert torch.equal(model[1].running_var, torch.ones(8))


def test_an_image_is_resized_and_normalised(tmp_path):
    pytest.importorskip("timm")
    from PIL import Image

    Image.new("L", (50, 40), 255).save(tmp_path / "white.png")
    _, (x,) = load_model(ModelSpec("sample_models:classifier", 2, (3, 16, 24), image=tmp_path / "white.png"))
    white = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(x, white[:, None, None].expand(2, 3, 16, 24))

    (tmp_path / "text.png").write_text("no picture")
    with pytest.raises(ArgumentError, match="cannot read the image"):
        load_model(ModelSpec("sample_models:classifier", image=tmp_path / "text.png"))


def test_top_five_names_imagenet_classes_and_numbers_others():
    pytest.importorskip("timm")
    logits = torch.zeros(1000)
    logits[1] = 50
    assert top_five(logits)[0] == ("goldfish", pytest.approx(1))
    assert [name for name, _ in top_five(torch.tensor([0.0, 2.0, 1.0]))] == ["class 1", "class 2", "class 0"]


def test_tensors_are_found_in_order():
    a, b, c = torch.zeros(3)
    assert [id(x) for x in tensors_in({"x": (a, [b, None]), "y": "text", "z": c})] == [id(a), id(b), id(c)]


def test_sizes_and_shapes():
    assert sample_shape(None, None) is None
    assert sample_shape("64", None) == (3, 64, 64)
    assert sample_shape("48x64", None) == (3, 48, 64)
    assert sample_shape(None, "2,100") == (2, 100)
