"""`longreach convert`, from a tiny teacher."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import longreach
from longreach.convert import conversion, outline
from longreach.convert.config import ConvertConfig
from longreach.convert.report import _PASSKEY, Report
from longreach.data import Corpus
from longreach.data.stored import read_record
from longreach.evals.solver import ModelSolver, measure_accuracy
from longreach.evals.tasks import Materials
from tests.hub import SMOL, require
from tests.models import micro_model

SMALL = {
    "batch.length": 32,
    "report.passkey_lengths": [96],
    "report.passkeys": 1,
    "report.context": 16,
    "system.device": "cpu",
}
SETTINGS = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


@pytest.fixture(autouse=True)
def _quick_report(monkeypatch):
    monkeypatch.setattr("longreach.convert.report.copy_bandwidth", lambda device: 1e10)
    monkeypatch.setattr("longreach.convert.report._SAMPLE_TOKENS", 4)


def test_a_sambay_learns_from_conversations_and_is_an_ordinary_model(cli, teacher, tmp_path):
    chats = [{"prompt": f"Add {n} and 1.", "completion": f"It is {n + 1}."} for n in range(99)]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    options = ["--to", "sambay", "--data", data, "--set", "model.window=8", *SETTINGS, "--json"]
    results = [
        cli("convert", teacher, *options, "--steps", steps, "--out", tmp_path / str(steps))
        for steps in (0, 30)
    ]
    assert [result.code for result in results] == [0, 0]
    assert "cross-attention" in results[0].err and "about 1 min" in results[0].err
    assert "no effect" not in results[1].err
    before, after = (json.loads(result.out) for result in results)
    assert after["held_out"]["chats.jsonl"]["kl"] < 0.8 * before["held_out"]["chats.jsonl"]["kl"]
    assert "not trained" in before["caveats"][0] and not after["caveats"]
    assert 6 * after["student"]["bytes_per_token"] == after["teacher"]["bytes_per_token"]

    student, out = longreach.load(tmp_path / "30"), tmp_path / "30"
    [exporter] = after["chosen"]["caches"]
    assert student.spec.blocks[exporter].mixer.export_kv
    assert student.tokenizer.template == longreach.load(teacher).tokenizer.template
    assert student.stated_context == longreach.load(teacher).stated_context == 48
    assert "KL on chats.jsonl" in (out / "report.html").read_text("utf-8")
    assert not list(out.glob("stages/**/*.safetensors"))
    assert (
        Corpus(out / "written").tokenizer().decode(Corpus(out / "written").read(0, 6)) == "<user>"
    )
    assert (
        cli("train", "--init", out, "--data", data, "--steps", 1, "--out", tmp_path / "on").code
        == 0
    )


def test_an_untrained_doge_is_its_teacher(cli, teacher, tmp_path):
    result = cli("convert", teacher, "--to", "doge", "--steps", 0, "--out", tmp_path, *SETTINGS)
    assert result.code == 0 and "flatters" in result.out
    ids = torch.randint(256, (1, 40))
    torch.testing.assert_close(longreach.load(tmp_path)(ids), longreach.load(teacher)(ids))


class Killed(BaseException):
    pass


class Killer(conversion.ConversionObserver):
    """Ends the conversion without warning, once at each part and within each stage."""

    def note(self, text):
        if text.startswith(("the teacher writes", "measured", "stage", "measuring")):
            self.die_once_at(text)

    def stepped(self, metrics):
        self.die_once_at((metrics["loss"], metrics["step"]) if metrics["step"] == 2 else None)

    def die_once_at(self, event):
        if event not in vars(self).setdefault("seen", {None}):
            self.seen.add(event)
            raise Killed


def test_a_conversion_killed_in_every_part_resumes_to_the_same_weights(teacher, tmp_path):
    settings = {"teacher.model": str(teacher), "to": "hybrid", "objective": "diffusion", "steps": 9}
    settings |= SMALL | {"align.share": 0.34, "checkpoint.every": 1}
    config = ConvertConfig.read(None, settings)
    conversion.convert(config, tmp_path / "whole")
    killer, kills = Killer(), 0
    while not (tmp_path / "killed" / "report.html").exists():
        try:
            conversion.convert(config, tmp_path / "killed", resume=True, observer=killer)
        except Killed:
            kills += 1
    assert kills == 9
    whole, killed = (tmp_path / name / "model/model.safetensors" for name in ("whole", "killed"))
    assert whole.read_bytes() == killed.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "choose --to"),
        ("--to mamba", "'hybrid', 'sambay' or 'doge'"),
        ("--to doge --set model.window=8", "model.window: unknown key"),
        ("--to doge --set align.share=0.5", "only a hybrid or a SambaY is aligned"),
        ("--to hybrid --set model.attention=[1,9]", "layer 9 is not among 0, 1"),
        ("--to hybrid --set model.block_size=8", "needs --objective diffusion"),
        ("--to hybrid --set lora.rank=4", "lora.rank: does not apply"),
        ("--to hybrid --set data.field=text", "need --data"),
        ("--to hybrid --data absent.txt", "absent.txt does not exist"),
        ("--to hybrid --set report.passkey_lengths=[8]", "report.passkey_lengths"),
        ("--to sambay --set model.caches=6", "room for 4"),
        ("--to sambay --set model.readers=[5]", "only if model.caches"),
        ("--objective diffusion --set model.block_size=5", "not whole blocks of 5"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, teacher, tmp_path, options, message):
    result = cli("convert", teacher, *options.split(), "--out", tmp_path / "out")
    assert result.code == 2 and message in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("preset", "to", "message"),
    [
        ("mamba2", "hybrid", "no attention layer"),
        ("sambay", "doge", "shares nothing"),
        ("samba", "sambay", "attention in every block"),
        ("diffusion-attention", "hybrid", "is a diffusion model"),
    ],
)
def test_an_unsuitable_teacher_is_refused(cli, tmp_path, preset, to, message):
    micro_model(preset).save(tmp_path / "teacher")
    result = cli("convert", tmp_path / "teacher", "--to", to, "--out", tmp_path / "out")
    assert result.code == 2 and message in result.err


def test_too_little_memory_is_said_first(cli, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "free_bytes", lambda device: 500_000)
    result = cli("convert", teacher, "--to", "hybrid", "--out", tmp_path / "out")
    assert result.code == 2 and "takes at least" in result.err
    assert not list(tmp_path.iterdir())


def test_a_conversion_of_version_1_resumes_with_its_teacher_alone(
    cli, teacher, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "samples", tmp_path / "samples"))
    stored = read_record(Report, Path("conversion-v1/report.json"))
    resume = "--resume", "--out", "conversion-v1"
    assert "other weights" in cli("convert", teacher, *resume).err
    assert "cannot resume with 5" in cli("convert", "--steps", 5, *resume).err
    assert "continue it with --resume" in cli("convert", *resume[1:]).err
    found = json.loads(cli("convert", "conversion-v1/teacher", *resume, "--json").out)
    for name, score in stored.held_out.items():
        assert found["held_out"][name]["kl"] == pytest.approx(score.kl, rel=1e-2)


@pytest.mark.parametrize("path", sorted(Path("configs/convert").glob("*.yaml")), ids=str)
def test_a_committed_config_is_valid(path):
    assert ConvertConfig.read(path, {"data.path": "prose.txt"}).resolved("cuda").steps


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_teacher_finds_the_reports_passkeys():
    require(SMOL, "model.safetensors")
    teacher = longreach.load(SMOL)
    solver, materials = ModelSolver(teacher), Materials(teacher.tokenizer)
    [cell] = measure_accuracy(solver, _PASSKEY, materials, [512], samples=5)
    assert cell.accuracy.mean == 1
