import copy
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint import FileSystemReader

import longreach
from longreach import LongreachError
from longreach.network.adapters import first_factors, merged
from longreach.objectives import Batch, objective_for
from longreach.spec import preset_names
from longreach.testing import assert_close, pin_choices, random_model
from longreach.train import TrainConfig, train
from longreach.train.config import Lora, Optimizer, System
from longreach.train.learner import Learner
from longreach.train.optimizers import adapt
from tests.models import micro_spec, without_repeats
from tests.train.children import StopAt
from tests.train.runs import assert_same_run, column, hybrid, micro_config, weights

IDS = torch.tensor([[5, 9, 2, 7, 1, 8, 3, 4] * 2])


def adapted(model, narrow=torch.float32, autocast=False):
    """A copy with adapters of rank 2 and scale 3, whose second factors are not zero."""
    model = copy.deepcopy(model)
    adapt(model.network, Lora(rank=2, alpha=6), narrow, autocast)
    factors = {name: 0.05 * torch.randn_like(t) for name, t in first_factors(model.network)}
    model.network.load_state_dict(factors, strict=False)
    return model, factors


def tuning(text, base, **overrides):
    settings = {"arch": None, "init": str(base), "lora__rank": 2, "optimizer__learning_rate": 0.01}
    return micro_config(text, **settings | overrides)


@pytest.fixture
def base(tmp_path):
    random_model(hybrid()).bfloat16().save(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("narrow", [torch.float32, torch.bfloat16])
def test_the_loss_and_gradients_are_pefts(narrow):
    model = random_model(hybrid()).bfloat16().float()
    ours, factors = adapted(model, narrow)
    assert ours.network.blocks[0].mixer.in_proj.weight.dtype == narrow
    paths = {name.rpartition(".")[0] for name in factors}
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=6, target_modules=[*paths]), model)
    theirs = {
        name: model.network.get_parameter(f"{name[:-1]}{name[-1].upper()}.default.weight")
        for name in factors
    }
    for name, weight in theirs.items():
        weight.data.copy_(factors[name])
    losses = [each.loss(IDS) for each in (ours, model)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    found = {n: w.grad for n, w in ours.network.named_parameters() if w.grad is not None}
    torch.testing.assert_close(found, {name: weight.grad for name, weight in theirs.items()})


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_learns_in_16_bits_and_merges(name):
    plain = random_model(without_repeats(micro_spec(name)))
    pin_choices(plain, 1e-5)
    model, factors = adapted(plain)
    with torch.no_grad():
        for path in {name.rpartition(".")[0] for name in factors}:
            weight = plain.network.get_parameter(f"{path}.weight")
            weight.copy_(merged(weight, factors[f"{path}.lora_a"], factors[f"{path}.lora_b"], 3))
        assert_close(plain(IDS), model(IDS), "merged against adapted", 1e-4)

    network = adapted(random_model(plain.spec), torch.bfloat16, autocast=True)[0].network
    maps = [m for m in network.modules() if isinstance(m, nn.Linear | nn.Embedding)]
    assert {module.weight.dtype for module in maps} == {torch.bfloat16}
    learner = Learner(network, objective_for(plain.spec), Optimizer(), System(precision="bf16"))
    learner.accumulate([Batch([IDS[0]], [0])])
    learnt = {n for n, w in network.named_parameters() if w.grad is not None and w.grad.any()}
    assert learnt == factors.keys()


def test_a_run_stores_adapters_alone_and_opens_and_exports_merged(text, base, cli, tmp_path):
    run, also = tmp_path / "run", "blocks.1.*norm.weight"
    config = tuning(text, base, lora__also_train=also, steps=12, validation__final_tokens=10_000)
    result = train(config, run)
    stored = weights(run)
    whole = {name for name in stored if "lora_" not in name}
    assert whole == {"blocks.1.mixer_norm.weight", "blocks.1.ffn_norm.weight"}
    saved = FileSystemReader(run / "checkpoints" / "step-00000012").read_metadata()
    assert {key.partition("/")[2] for key in saved.state_dict_metadata} == stored.keys()

    # A run that learns nothing scores the merged model as the run scored its adapters.
    still = {"steps": 1, "optimizer__learning_rate": 1e-30, "validation__final_tokens": 10_000}
    scores = [
        train(micro_config(text, arch=None, init=str(start), **still), tmp_path / f"{start.name}-0")
        for start in (base, run)
    ]
    assert result.held_out.tokens == scores[1].held_out.tokens
    assert result.held_out.loss == pytest.approx(scores[1].held_out.loss, rel=1e-5)
    assert result.held_out.loss < scores[0].held_out.loss - 0.1
    assert column(run, "loss")[0] == pytest.approx(scores[0].loss, rel=1e-6)

    expected = longreach.load(run)(IDS)
    assert cli("export", run, "--out", tmp_path / "out").code == 0
    shutil.rmtree(base)
    assert not any("lora" in name for name in load_file(tmp_path / "out" / "model.safetensors"))
    assert torch.equal(longreach.load(tmp_path / "out")(IDS), expected)


def test_a_base_may_move_but_not_change(text, base, tmp_path):
    run = tmp_path / "run"
    train(tuning(text, base), tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        train(tuning(text, base), run, observer=StopAt(3))
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(LongreachError, match=r"trained on .*base.* does not exist.*adapters.json"):
        longreach.load(run)
    random_model(hybrid(), seed=1).save(base)
    with pytest.raises(LongreachError, match="weights have changed"):
        longreach.load(run)
    with pytest.raises(LongreachError, match=r"weights have changed.*--init"):
        train(TrainConfig(), run, resume=True)
    train(TrainConfig(init=str(moved)), run, resume=True)
    assert_same_run(run, tmp_path / "unbroken")
    longreach.load(run)


@pytest.mark.parametrize("remedy", ["manifest", "resume"])
def test_a_finished_run_that_moved_with_its_base_is_told_what_to_do(text, remedy, cli, tmp_path):
    random_model(hybrid()).save(tmp_path / "old/base")
    train(tuning(text, tmp_path / "old/base", steps=2), tmp_path / "old/run")
    expected = longreach.load(tmp_path / "old/run")(IDS)
    new = (tmp_path / "old").rename(tmp_path / "new")
    run, manifest = new / "run", new / "run/model/adapters.json"
    assert f"write its place as the base in {manifest}" in cli("generate", run).err
    if remedy == "manifest":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"base": "../../base"}))
    else:
        assert cli("train", "--resume", "--out", run, "--init", new / "base").code == 0
    assert torch.equal(longreach.load(run)(IDS), expected)


def test_adapters_stack_on_those_of_a_random_base_that_moves_with_its_run(text, tmp_path):
    train(micro_config(text, lora__rank=2, steps=2), tmp_path / "run")
    first = (tmp_path / "run").rename(tmp_path / "first")
    train(tuning(text, first, steps=2), tmp_path / "second")
    own, path = weights(tmp_path / "second"), "blocks.1.ffn.in_proj"
    before, after = (
        longreach.load(run).network.get_submodule(path) for run in (first, tmp_path / "second")
    )
    change = 16 * own[f"{path}.lora_b"] @ own[f"{path}.lora_a"]
    assert change.any()
    torch.testing.assert_close(after.weight, before.weight + change)

    config = json.loads((first / "model" / "config.json").read_text())
    config["spec"]["blocks"][1]["ffn"]["hidden"] = 8
    with pytest.raises(LongreachError, match="shape"):
        longreach.load(first, config={"spec": config["spec"]})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora__alpha": 8}, "need a lora.rank"),
        ({"optimizer__momentum": 0.5}, "momentum is Muon's"),
        ({"data__loss_on": "assistant"}, "'assistant' would have no effect: .* is text"),
        ({"lora__rank": 2, "lora__targets": "*.q_proj"}, r"matches no name, such as blocks\.0"),
        ({"optimizer__rate_scales": {"*": 0}}, "nothing to train"),
        ({"optimizer__rate_scales": {"embeddings.*": 0}}, "rate_scales: .* matches no name"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(text, tmp_path, settings, cause):
    with pytest.raises(LongreachError, match=cause):
        train(micro_config(text, **settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()
