import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from matplotlib.figure import Figure
from torch.nn import functional as F

import longreach
from longreach.train import load_config
from longreach.train.config import RateSchedule, model_spec, resolved
from longreach.train.run import RunFolder, plot_loss, read_metrics
from longreach.train.validation import HeldOut
from tests.train.runs import column, micro_config

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
MICRO = ["--arch", "transformer", "--set", "model.width=16", "--set", "model.depth=2"]
QUICK = ["--device", "cpu", "--steps", 2, "--set", "batch.length=32"]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    # The plot is slower than the run itself.
    monkeypatch.setattr("longreach.train.run.plot_loss", lambda run, title: None)

    def command(*arguments, out="run"):
        result = cli("train", *QUICK, "--out", tmp_path / out, "--json", "--no-sample", *arguments)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return command


def test_with_no_data_it_learns_english_and_ends_with_a_score_a_plot_and_a_sample(cli, tmp_path):
    result = cli("train", *MICRO, *QUICK, "--steps", 40, "--out", tmp_path / "run")
    assert result.code == 0, result.err
    assert "tokens/s" in result.err and "left" in result.err
    assert "bits per byte" in result.out and len(result.out.partition("Sample")[2]) > 20
    assert (tmp_path / "run" / "loss.png").read_bytes().startswith(b"\x89PNG")
    lines = list(read_metrics(tmp_path / "run" / "metrics.jsonl"))
    assert lines[-1]["held_out"]["loss"] < lines[0]["loss"] - 1
    for name in ("gradient_norm", "tokens_per_second", "mfu", "memory_bytes", "learning_rate"):
        assert all(line[name] > 0 for line in lines)


@pytest.mark.parametrize("final_tokens", [50, 400])
def test_the_plot_sets_apart_a_final_score_on_another_sample(final_tokens, tmp_path, monkeypatch):
    folder, figures = RunFolder(tmp_path), []
    with folder.metrics.open("w") as file:
        for step, tokens in enumerate([50, 50, final_tokens], 1):
            scores = {"loss": 9 - step, "tokens": tokens, "bytes": tokens}
            held_out = dict.fromkeys(HeldOut.model_fields, 1) | scores | {"upper_bound": False}
            print(json.dumps({"tokens": 10 * step, "loss": 5, "held_out": held_out}), file=file)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    plot_loss(folder, "run")
    drawn = [
        (line.get_xydata().tolist(), line.get_markerfacecolor() == "none")
        for line in figures[0].axes[0].lines[2:]
    ]
    earlier, final = [[10, 8], [20, 7]], [[30, 6]]
    joined, apart = [(earlier + final, False)], [(earlier, False), (final, True)]
    assert drawn == (joined if final_tokens == 50 else apart)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:270"])
def test_held_out_bits_per_byte_equal_a_direct_calculation(run, text, tmp_path, tokenizer):
    held = "naïve 😀 red fish, 第二 blue fish " * 4
    (tmp_path / "held.txt").write_text(held, encoding="utf-8")
    validation = ["--set", f"data.validation={tmp_path / 'held.txt'}"]
    report = run(*MICRO, "--data", text, "--tokenizer", tokenizer, *validation)
    model = longreach.load(tmp_path / "run")
    end = model.tokenizer.eos_id
    ids = torch.tensor([end, *model.tokenizer.encode(held), end])
    rows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    losses = [F.cross_entropy(model(x[None])[0], y, reduction="none").detach() for x, y in rows]
    mean = torch.cat(losses).mean().item()
    bits = mean * (len(ids) - 1) / math.log(2)
    assert report["bits_per_byte"] == pytest.approx(bits / len(held.encode()), 1e-5)
    surpluses = torch.stack([(row - mean).sum() for row in losses])
    error = surpluses.std().item() * math.sqrt(len(losses)) / (len(ids) - 1)
    assert report["held_out"]["loss_error"] == pytest.approx(error, 1e-3)
    assert report["held_out"]["tokens"] == len(ids) - 1


def test_eval_scores_a_runs_held_out_text_unless_given_other(cli, run, tmp_path):
    (tmp_path / "book.txt").write_text("x" * 900 + "é" * 3 + "the end of the book, " * 4, "utf-8")
    (tmp_path / "end.txt").write_text("é" * 2 + "the end of the book, " * 4, "utf-8")
    run(*MICRO, "--data", tmp_path / "book.txt", "--set", "data.held_out=0.09")  # Cuts the first é.
    own, named = (
        json.loads(cli("eval", tmp_path / "run", "--json", *data).out)
        for data in ([], ["--data", tmp_path / "end.txt"])
    )
    assert own == named and own["context"] == 32


def test_diffusion_adds_a_mask_token_and_reports_a_bound(run, text, tmp_path):
    held_out = run(*MICRO, "--data", text, "--objective", "diffusion")["held_out"]
    assert held_out["upper_bound"] and held_out["loss_error"] > 0
    assert longreach.load(tmp_path / "run").spec.mask_token_id == 257


def test_the_saved_config_and_a_prepared_corpus_repeat_a_run(cli, run, text, tmp_path):
    first = run(*MICRO, "--data", text, "--tokenizer", "bpe:270")
    assert cli("prepare", text, "--tokenizer", "bpe:270", "--out", tmp_path / "c").code == 0
    again = run(tmp_path / "run" / "config.yaml", "--data", tmp_path / "c", out="again")
    assert again["held_out"] == first["held_out"]
    for name in ("bytes", "bpe:300"):
        other = cli("train", "--data", tmp_path / "c", "--tokenizer", name, "--out", tmp_path / "x")
        assert other.code == 2 and "prepared with another tokenizer" in other.err


def test_init_continues_from_a_models_weights_and_tokenizer(cli, run, text, tmp_path):
    first = run(*MICRO, "--data", text, "--tokenizer", "bpe:270", "--steps", 30)
    run("--init", tmp_path / "run", "--data", text, out="tuned")
    assert column(tmp_path / "tuned", "loss")[0] < first["loss"] + 0.3 < math.log(270) - 0.5
    clash = cli("train", "--init", tmp_path / "run", "--size", "small", "--out", tmp_path / "x")
    assert clash.code == 2 and "size cannot be set" in clash.err


def test_tensorboard_gets_the_metrics(run, text, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(*MICRO, "--data", text, "--set", "tensorboard=true")
    board = events.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == column(tmp_path / "run", "loss")
    assert [event.step for event in board.Scalars("held_out/bits_per_byte")] == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing.txt", "missing.txt does not exist"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data short.txt", "short.txt is too short: it has 13 tokens"),
        ("--arch sanbay", "did you mean 'sambay'"),
        ("--size 10", "cannot have 10 parameters"),
        ("--size 2t", "takes at least"),
        ("--resume", "run holds no run to resume"),
        ("--from mine", "mine holds no run to continue"),
        ("--steps 0", "steps: input should be greater than 0"),
        ("--objective masked", "objective: input should be 'ar' or 'diffusion'"),
        ("--set optimizer.learning_rat=1", "did you mean 'learning_rate'"),
        ("--set learning_rate=1", "did you mean 'optimizer.learning_rate'"),
        ("--set model.windw=8", "did you mean 'window'"),
        ("--set model.vocab_size=100", "too small for the tokenizer's 257"),
        ("--set steps", "not key=value"),
        ("--set data.encoding=latin-99", "unknown encoding"),
        ("--objective diffusion --set batch.length=40", "not whole blocks of 32"),
        ("--tokenizer bpe:many", "as in bpe:8192"),
        ("--device tpu", "unknown device"),
        ("bad.yaml", "bad.yaml:3: batch.lenght: unknown key 'lenght'; did you mean 'length'"),
        ("--out short.txt", "short.txt is a file"),
        ("--out mine", "mine already holds config.yaml"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("short.txt").write_text("One sentence.")
    Path("bad.yaml").write_text("steps: 3\nbatch:\n  lenght: 3\n")
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    result = cli("train", "--out", "run", *arguments.split())
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_holds_a_run_is_left_alone(cli, run, text, tmp_path):
    run(*MICRO, "--data", text)
    before = (tmp_path / "run" / "metrics.jsonl").read_bytes()
    again = cli("train", "--out", tmp_path / "run")
    assert again.code == 2 and "already holds a run" in again.err
    assert (tmp_path / "run" / "metrics.jsonl").read_bytes() == before
    assert run("--resume", "--steps", 3)["steps"] == 3


def test_options_override_the_file(run, text, tmp_path):
    config = micro_config(text, seed=5).model_dump(mode="json", exclude_unset=True)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    run(tmp_path / "run.yaml", "--set", "optimizer.learning_rate=3e-4")
    saved = load_config(tmp_path / "run" / "config.yaml")
    assert (saved.seed, saved.steps, saved.batch.rows, saved.batch.length) == (5, 2, 5, 32)
    assert saved.optimizer.learning_rate == 3e-4


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (RateSchedule(warmup=1 / 3, decay=1), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (RateSchedule(warmup=0, decay=1 / 3, floor=0.2), [1, 1, 1, 1, 1, 0.6]),
        (RateSchedule(warmup=0.5, decay=1, shape="cosine"), [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_the_schedule_rises_holds_and_falls(schedule, factors):
    assert [schedule.factor(step, 6) for step in range(6)] == pytest.approx(factors)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_the_example_configs_resolve(path):
    config = load_config(path)
    tokens = int(config.tokenizer.removeprefix("bpe:")) if config.tokenizer else 257
    batch = resolved(config, model_spec(config, tokens), "cuda", 10**9).batch
    assert batch.rows >= batch.micro_rows >= 1
