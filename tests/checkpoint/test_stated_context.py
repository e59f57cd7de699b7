"""The context that a checkpoint states stays with every model that is made from it."""

import json

import pytest
from transformers import AutoModelForCausalLM

import longreach
import longreach.hf
from longreach.train import train
from tests.interop.checkpoints import reference_model
from tests.models import micro_model
from tests.train.runs import micro_config, write_text


def checkpoint(folder, name="llama"):
    reference_model(name, max_position_embeddings=48, vocab_size=257).save_pretrained(folder)
    micro_model("transformer").tokenizer.save(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("base"))


def test_loading_and_saving_keep_it_unless_it_is_changed(base, tmp_path):
    longreach.load(base).save(tmp_path)
    assert longreach.load(tmp_path).stated_context == 48
    assert longreach.load(base, config={"max_position_embeddings": 96}).stated_context == 96
    assert longreach.load(base, ntk_factor=2).stated_context is None
    micro_model("transformer").save(tmp_path)
    assert longreach.load(tmp_path).stated_context is None


@pytest.mark.parametrize("options", [[], ["--format", "wrapper"], ["--quantize", "int8"]])
def test_an_export_keeps_it(base, options, cli, tmp_path):
    assert cli("export", base, "--out", tmp_path, *options).code == 0
    assert longreach.load(tmp_path).stated_context == 48
    if "int8" not in options:
        assert AutoModelForCausalLM.from_pretrained(tmp_path).config.max_position_embeddings == 48


def test_an_export_leaves_the_key_to_a_rope_scaling(cli, tmp_path):
    config = checkpoint(tmp_path / "theirs", "llama dynamic") / "config.json"
    model = longreach.load(config.parent)
    model.stated_context = 96
    model.save(tmp_path / "ours")
    assert cli("export", tmp_path / "ours", "--out", tmp_path / "out").code == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 48


@pytest.mark.parametrize(
    ("settings", "stated"),
    [({}, 48), ({"lora.rank": 2}, 48), ({"batch.length": 64}, 64), ({"model.ntk_factor": 2}, None)],
)
def test_tuning_keeps_it_unless_it_extends_the_context(base, settings, stated, tmp_path):
    config = micro_config(write_text(tmp_path / "text.jsonl"), arch=None, steps=1, **settings)
    train(config.overridden({"init": str(base)}), tmp_path / "saved")
    train(config, tmp_path / "held", model=(model := longreach.load(base)))
    assert longreach.load(tmp_path / "saved").stated_context == model.stated_context == stated
