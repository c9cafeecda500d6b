"""Tiny local configurations: nothing is downloaded."""

import json

import pytest
import torch

from stridewise.bench.models.encoders import is_encoder
from stridewise.bench.models.loading import ModelSpec, load_model
from stridewise.errors import ArgumentError

pytest.importorskip("transformers")

SMALL = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
CONFIGS = {
    "distilbert": dict(dim=16, n_layers=1, n_heads=2, hidden_dim=16, vocab_size=50, max_position_embeddings=20),
    "t5": dict(d_model=16, num_layers=1, num_heads=2, d_kv=8, d_ff=16, vocab_size=50),
    "dinov2": dict(**SMALL, image_size=28),
    "wav2vec2": dict(**SMALL, conv_dim=[8], conv_stride=[5], conv_kernel=[10], num_conv_pos_embeddings=4),
    "whisper": dict(d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=10),
}


@pytest.fixture
def folder(tmp_path):
    def write(kind):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **CONFIGS[kind]}))
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("kind", "options", "shapes", "result"),
    [
        ("distilbert", {}, [(2, 20), (2, 20)], (2, 20, 16)),
        ("t5", {"sequence_length": 7}, [(2, 7), (2, 7)], (2, 7, 16)),
        ("dinov2", {}, [(2, 3, 28, 28)], (2, 5, 16)),
        ("dinov2", {"shape": (3, 14, 42)}, [(2, 3, 14, 42)], (2, 4, 16)),
        ("wav2vec2", {"sequence_length": 50}, [(2, 50)], (2, 9, 16)),
        ("whisper", {}, [(2, 80, 20)], (2, 10, 12)),
    ],
)
def test_each_kind_gets_its_own_inputs(folder, kind, options, shapes, result):
    model, inputs = load_model(ModelSpec(folder(kind), batch=2, **options))
    assert [x.shape for x in inputs] == shapes
    assert model(*inputs)[0].shape == result


def test_a_batch_of_text_is_padded(folder):
    _, (_, mask) = load_model(ModelSpec(folder("distilbert"), batch=4, sequence_length=16))
    assert mask.sum(1).tolist() == [16, 14, 12, 10]


def test_pretrained_reads_the_folders_weights(folder):
    name = folder("distilbert")
    saved = load_model(ModelSpec(name))[0].model
    saved.embeddings.word_embeddings.weight.data.fill_(3)
    saved.save_pretrained(name)
    loaded = load_model(ModelSpec(name, pretrained=True))[0].model
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("distilbert", {"sequence_length": 21}, "positions for 20 tokens"),
        ("distilbert", {"shape": (3, 8, 8)}, "use --sequence-length"),
        ("distilbert", {"pretrained": True}, "could not load"),
        ("dinov2", {"sequence_length": 8}, "text and speech"),
    ],
)
def test_mistakes(folder, kind, options, message):
    with pytest.raises(ArgumentError, match=message):
        load_model(ModelSpec(folder(kind), **options))


def test_explain_takes_a_folder_and_a_length(run, folder):
    outcome = run("explain", folder("distilbert"), "--sequence-length", 11)
    assert outcome.status == 0, outcome.err
    assert "11, 16]" in outcome.out


def test_other_kinds_of_name_keep_their_meaning():
    assert is_encoder("facebook/dinov2-small")
    assert not any(map(is_encoder, ["resnet18", "timm/resnet18", "hf-hub:owner/name", "local-dir:a/b", "nets:build"]))
