"""Features of training and evaluation that meet in one run, and the pairs that are refused."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from matplotlib.text import Text

import longreach
from longreach import LongreachError
from longreach.evals.compare import report
from longreach.network.adapters import FACTORS
from longreach.objectives import Batch, objective_for
from longreach.spec import (
    DynamicMaskAttention,
    GatedConvolution,
    GatedDeltaNet,
    Parallel,
    RoutedExperts,
)
from longreach.testing import random_model
from longreach.train import Observer, train
from tests.api.test_quantized import rounded
from tests.interop.checkpoints import IDS, assert_same, reference_model, their_logits
from tests.text.folders import tokenizer_folder
from tests.train.runs import assert_same_run, column, hybrid, micro_config, weights, write_text

ROOT = Path(__file__).parents[2]
LORA, MUON = {"lora.rank": 2}, {"optimizer.kind": "muon"}


def student(name, objective):
    """`hybrid`, with its attention replaced by what conversions and the newer families have."""
    spec, two_way = hybrid(objective), objective == "diffusion"
    scan, top = spec.blocks
    heads = {"heads": 2, "kv_heads": 1, "head_dim": 8}
    kept = {"keep_window": 8, "keep_recent": 4, "keep_own": two_way, "sinks": 1}
    delta = {"heads": 2, "key_heads": 1, "key_dim": 8, "value_dim": 8, "bidirectional": two_way}
    layers = {
        "sinks": {"mixer": top.mixer.replace(window=4, sinks=2)},
        "doge": {"mixer": DynamicMaskAttention(gate="additive", **heads, **kept)},
        "deltanet": {
            "mixer": GatedDeltaNet(**delta),
            "ffn": RoutedExperts(experts=4, hidden=8, shared=8, selection_bias=True),
        },
        "parallel": {
            "mixer": Parallel(mixers=[top.mixer, GatedConvolution(inner=8, bidirectional=two_way)])
        },
    }
    return spec.replace(blocks=[scan, top.replace(**layers[name])])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Text, conversations, a model of each objective, and those two in 8 bits."""
    folder = tmp_path_factory.mktemp("pairs")
    write_text(folder / "text.jsonl")
    talks = ({"prompt": f"q{n}", "completion": "red fish"[: 1 + n % 8]} for n in range(40))
    (folder / "talks.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in talks))
    for objective in ("ar", "diffusion"):
        random_model(hybrid(objective)).save(folder / objective)
        longreach.load(folder / objective, quantize="int8").save(folder / f"{objective}-int8")
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def tuning(start, data="text.jsonl", **settings):
    shape = {"arch": None, "steps": 2, "batch.rows": 2, "batch.length": 48}
    return micro_config(data, **shape | {"init": str(start)} | settings)


class Notes(Observer):
    def __init__(self):
        self.heard = []

    def note(self, text):
        self.heard.append(text)


class Killer(Observer):
    def stepped(self, metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("name", "objective", "data", "settings"),
    [
        ("sinks", "diffusion", "talks.jsonl", MUON | {"teacher.model": "ar"}),
        ("doge", "ar", "text.jsonl", {"teacher.model": "ar", "teacher.match": "mixers"}),
        ("deltanet", "ar", "talks.jsonl", MUON | {"teacher.model": "ar-int8"}),
        ("parallel", "diffusion", "text.jsonl", {"diffusion.form": "single-frontier"}),
    ],
)
def test_lora_learns_and_resumes_with_recomputation(name, objective, data, settings, tmp_path):
    (start := random_model(student(name, objective))).save(tmp_path / "start")
    config = tuning(tmp_path / "start", data, **LORA, **settings, checkpoint__every=1)
    train(config, plain := tmp_path / "plain")
    recomputing, run = config.overridden({"system.recompute": True}), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(recomputing, run, observer=Killer())
    train(recomputing, run, resume=True)
    assert_same_run(run, plain, 1e-5)
    assert all(stored.endswith((*FACTORS, "selection_bias")) for stored in weights(run))
    ids = torch.arange(1, 17)[None]
    assert not torch.allclose(longreach.load(run)(ids), start(ids), atol=1e-5)


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_adapters_start_at_the_loss_of_their_base_on_conversations(objective, tmp_path):
    settings = {"steps": 1, "teacher.model": "ar-int8", "teacher.share": 0.5}
    train(tuning(objective, "talks.jsonl", **settings), tmp_path / "whole")
    train(tuning(objective, "talks.jsonl", **settings, **LORA), tmp_path / "lora")
    assert column(tmp_path / "lora", "loss") == pytest.approx(column(tmp_path / "whole", "loss"))


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
@pytest.mark.parametrize("name", ["sinks", "doge"])
def test_each_packed_document_has_sinks_of_its_own(name, objective):
    network = random_model(student(name, objective)).network
    own, documents = objective_for(network.spec), [torch.randint(256, (n,)) for n in (25, 2, 29)]

    def losses(chosen):
        inputs = own.collate(Batch([documents[i] for i in chosen], chosen), network.device)
        return inputs.by_document(own.loss(network, inputs).terms)

    alone = torch.cat([losses([index]) for index in range(3)])
    torch.testing.assert_close(losses([0, 1, 2]), alone, rtol=1e-5, atol=0)


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
@pytest.mark.parametrize(
    ("options", "key"),
    [
        ("ppl --data text.jsonl --max-tokens 60", "loss"),
        ("kl --teacher ar-int8 --data text.jsonl --max-tokens 60", "loss"),
        ("gen-ppl --judge ar-int8 --samples 2 --set max_tokens=4", "texts"),
        ("mqar --lengths 30 --samples 2", "cells"),
        ("passkey --lengths 100 --depths 0 --samples 1", "cells"),
    ],
)
def test_a_model_in_8_bits_is_evaluated_as_its_rounded_floats(
    options, key, objective, cli, tmp_path
):
    rounded(longreach.load(objective)).float().save(tmp_path / "rounded")
    narrow, wide = (
        json.loads(cli("eval", *source, "--task", *options.split(), "--json").out)[key]
        for source in ([objective, "--quantize", "int8"], [tmp_path / "rounded"])
    )
    assert narrow == (pytest.approx(wide, rel=1e-4) if key == "loss" else wide)


@pytest.mark.parametrize(
    ("start", "settings", "cause"),
    [
        ("ar-int8", LORA, "is quantised, so it cannot be trained"),
        ("ar", {"teacher.model": "diffusion"}, "can only teach a diffusion model"),
        ("diffusion", {"teacher.model": "ar", "teacher.match": "mixers"}, "between autoregressive"),
        ("diffusion", {"teacher.model": "ar", "diffusion.form": "single-frontier"}, "all-blocks"),
        ("ar", LORA | {"lora.targets": "*.experts"}, "lora.targets: .* matches no name"),
        ("ar", {"optimizer.rate_scales": {"*": 0}}, "every weight is frozen"),
    ],
)
def test_train_and_compare_refuse_before_any_step(start, settings, cause, tmp_path):
    with pytest.raises(LongreachError, match=cause):
        train(tuning(start, **settings), tmp_path / "run")
    arms = {"sound": {}, "unsound": {"init": start} | settings}
    with pytest.raises(LongreachError, match=cause):
        longreach.compare({"train": tuning("ar").given(), "arms": arms}, tmp_path / "comparison")
    assert not any(tmp_path.iterdir())


def test_initial_models_are_not_resized_to_match_operations(tmp_path):
    arms = {name: {"init": name} for name in ("ar", "diffusion")}
    with pytest.raises(LongreachError, match="its init fixes the size"):
        longreach.compare({"train": tuning("ar").given(), "arms": arms, "match": "flops"}, tmp_path)


def test_settings_without_effect_get_a_notice(tmp_path):
    idle = {"diffusion.mask_rates": [0.2, 0.8], "system.graphs": True, "system.recompute": True}
    for name, settings in ("plain", {}), ("idle", idle):
        train(tuning("ar", steps=1, **settings), tmp_path / name, observer=(notes := Notes()))
        assert sum("no effect" in note for note in notes.heard) == 2 * bool(settings)


def test_a_plug_in_is_compared_under_diffusion_and_its_figures_say_so(cli, tmp_path, monkeypatch):
    labels, lone, draw = set(), [], report.panels

    def watched(*arguments, **options):
        with draw(*arguments, **options) as grid:
            yield grid
            labels.update(text.get_text() for text in grid[0].figure.findobj(Text))
            for axes in grid:
                if legend := axes.get_legend():
                    lone.extend([*legend.legend_handles, *axes.lines[::2]])

    monkeypatch.setattr(report, "panels", contextmanager(watched))
    examples, out = ROOT / "examples", tmp_path / "out"
    settings = ["size=44k", "model.block_size=4", "batch.rows=2", "batch.length=16"]
    settings += ["validation.every=1", "validation.tokens=16"]
    result = cli(
        "--plugin", examples / "gated_average.py", "compare", "--objective", "diffusion",
        "--arch", f"{examples / 'gated_average.yaml'},transformer", "--data", "text.jsonl",
        "--steps", 2, "--seeds", 1, "--jobs", 1, "--device", "cpu", "--out", out,
        *(word for setting in settings for word in ("--set", setting)),
    )  # fmt: skip
    assert result.code == 0, result.err
    assert str(out / "plots") in result.out
    assert (out / "plots" / "scores-1.pdf").read_bytes().startswith(b"%PDF")
    assert {"gated_average", "held-out bits per byte, upper bound"} <= labels
    assert "final score, on another sample" in labels
    # Three panels, each with the legend's marker and the final point of either arm.
    assert [line.get_markerfacecolor() for line in lone] == ["none"] * 9
    assert not any("yaml" in label for label in labels)
    assert "yaml" not in (out / "results.tex").read_text()


def test_finished_runs_are_one_arm_whatever_tracked_them(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "charts", lambda comparison, folder: [])
    runs = [tmp_path / "0", tmp_path / "1"]
    for seed, run in enumerate(runs):
        train(tuning("ar", "talks.jsonl", steps=1, seed=seed, **LORA), run)
    saved = runs[1] / "config.yaml"
    saved.write_text(saved.read_text().replace("wandb: false", "wandb: true"))
    assert [row["seeds"] for row in longreach.compare(runs, tmp_path / "both").table] == [2]


@pytest.mark.parametrize(
    "case",
    [
        "nemotron_h latent",
        "falcon_h1 multiplied",
        *(
            pytest.param(c, marks=pytest.mark.slow)
            for c in ("granitemoehybrid experts", "lfm2_moe")
        ),
    ],
)
def test_a_familys_checkpoint_takes_adapters_and_goes_back_to_transformers(case, cli, tmp_path):
    start, run, out = (tmp_path / name for name in ("start", "run", "out"))
    (theirs := reference_model(case, vocab_size=288)).save_pretrained(start)
    tokenizer_folder(start)
    train(tuning(start, **LORA, **MUON, optimizer__learning_rate=0.02), run)
    assert cli("export", run, "--out", out).code == 0
    tuned = their_logits(transformers.AutoModelForCausalLM.from_pretrained(out))
    assert_same(tuned, longreach.load(run)(IDS))
    assert not torch.allclose(tuned, their_logits(theirs), atol=1e-2)


def test_a_conversion_takes_adapters_under_its_teacher(tmp_path):
    converted = ROOT / "tests" / "samples" / "conversion-v1"
    settings = {"steps": 1, "teacher.model": str(converted / "teacher")}
    train(tuning(converted, **settings), whole := tmp_path / "whole")
    train(tuning(converted, **settings, **LORA), run := tmp_path / "lora")
    assert column(run, "loss") == pytest.approx(column(whole, "loss"))
    assert not torch.equal(longreach.load(run)(IDS), longreach.load(converted)(IDS))


@pytest.mark.gpu
@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_lora_and_muon_learn_the_same_from_graphs(objective, tmp_path):
    settings = LORA | MUON | {"steps": 12, "system.device": "cuda", "system.precision": "fp32"}
    for graphs in (False, True):
        config = tuning(objective, "talks.jsonl", **settings, system__graphs=graphs)
        train(config, tmp_path / str(graphs), observer=(notes := Notes()))
        assert any("CUDA graphs" in note for note in notes.heard) == graphs
    losses = [column(tmp_path / name, "loss") for name in ("True", "False")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
