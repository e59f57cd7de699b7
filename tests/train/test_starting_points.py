"""Runs from a model in memory, and from a saved one whose context is extended."""

import copy

import pytest
import torch

import longreach
from longreach import LongreachError
from longreach.testing import random_model
from longreach.train import load_config, train
from longreach.train.config import model_spec
from tests.models import micro_spec
from tests.train.children import StopAt
from tests.train.runs import assert_same_run, hybrid, micro_config, weights


@pytest.mark.parametrize("rank", [None, 2])
def test_a_model_in_memory_trains_as_its_saved_copy_and_takes_the_weights(text, tmp_path, rank):
    model, config = random_model(hybrid()), micro_config(text, arch=None, steps=3, lora__rank=rank)
    model.save(tmp_path / "start")
    train(config.overridden({"init": str(tmp_path / "start")}), tmp_path / "saved")
    with pytest.raises(SystemExit):
        train(config, tmp_path / "run", model=model, observer=StopAt(1))
    other = longreach.Model(hybrid("diffusion"))
    with pytest.raises(LongreachError, match="another architecture"):
        train(config, tmp_path / "run", model=other, resume=True)
    table = model.network.embedding.weight
    train(config, tmp_path / "run", model=model, resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "saved")
    expected = longreach.load(tmp_path / "saved").state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert model.network.embedding.weight is table


def test_what_the_caller_froze_stays_frozen(text, tmp_path):
    model = random_model(hybrid())
    model.network.blocks[0].requires_grad_(False)
    before = copy.deepcopy(model.network.state_dict())
    train(micro_config(text, arch=None, steps=1), tmp_path, model=model)
    for name, weight in weights(tmp_path).items():
        assert torch.equal(weight, before[name]) == name.startswith("blocks.0."), name


def test_a_model_that_a_run_could_not_store_is_refused(text, tmp_path):
    model, config = random_model(hybrid()), micro_config(text, arch=None)
    with pytest.raises(LongreachError, match=r"must be a longreach\.Model"):
        train(config, tmp_path, model="runs/book")
    with pytest.raises(LongreachError, match="takes the place of init"):
        train(config.overridden({"init": "runs/book"}), tmp_path, model=model)
    ffn = model.network.blocks[1].ffn
    ffn.in_proj = torch.nn.Sequential(ffn.in_proj)
    with pytest.raises(LongreachError, match=r"differs from its spec at blocks\.1\.ffn\.in_proj"):
        train(config, tmp_path, model=model)


@pytest.mark.parametrize("name", ["transformer-ls", "doge"])
def test_init_takes_another_rope_and_window_as_the_preset_would(name):
    changes = {"window": 12, "rope_base": 5e5, "ntk_factor": 2.0}
    config = load_config(None, {"model": changes})
    assert model_spec(config, 257, micro_spec(name)) == micro_spec(name, **changes)


def test_an_extended_run_saves_its_rope(text, tmp_path):
    model = random_model(micro_spec("transformer"))
    scaling = {"kind": "yarn", "factor": 4, "context": 16}
    train(
        micro_config(text, arch=None, steps=1, model__rope_scaling=scaling), tmp_path, model=model
    )
    assert model.spec == longreach.load(tmp_path).spec
    assert {block.mixer.rope.scaling.factor for block in model.spec.blocks} == {4}


@pytest.mark.parametrize(
    "change", [{"objective": "diffusion"}, {"arch": "doge"}, {"model.window": 8}, {"depth": 3}]
)
def test_any_other_change_points_to_convert(change):
    with pytest.raises(LongreachError, match="longreach convert"):
        model_spec(load_config(None, change), 257, micro_spec("transformer"))
