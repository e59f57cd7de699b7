"""Stored files that are damaged or hostile stop a resume, and nothing is lost."""

import json
import os
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

import longreach
from longreach import LongreachError
from longreach.cli.values import parse_settings
from longreach.train import TrainConfig, load_config, train

SAMPLES = Path(__file__).parents[1] / "samples"
NESTED = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
MERGED = [f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 12)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(run, cause):
    before = contents(run)
    with pytest.raises(LongreachError, match=cause):
        train(TrainConfig(steps=3), run, resume=True)
    with pytest.raises(LongreachError, match=cause):
        train(TrainConfig(steps=3), run.with_name("copy"), origin=run)
    assert contents(run) == before


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLES / "run-v2", tmp_path / "run")


def test_a_lora_run_in_the_second_format_opens_and_resumes(run):
    ids = torch.tensor([[*b"red fish"]])
    assert longreach.load(run).loss(ids).item() == pytest.approx(5.635867, rel=1e-5)
    assert train(TrainConfig(steps=3), run, resume=True).loss == pytest.approx(5.726530, rel=1e-4)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "progress.json"])
def test_one_flipped_bit_is_found_and_named(run, name):
    file = run / "checkpoints" / "step-00000002" / name
    data = bytearray(file.read_bytes())
    data[data.index(b'"step": ') + 8 if name == "progress.json" else len(data) // 2] ^= 1
    file.write_bytes(data)
    assert_refused(run, f"step-00000002 is damaged: {name} does not match its checksum")


def test_a_tokenizer_that_gives_other_ids_is_found(run):
    file = run / "tokenizer" / "tokenizer.json"
    saved = json.loads(file.read_bytes())
    ids = saved["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(saved))
    assert_refused(run, "tokenizer is damaged or was edited")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["call", "bytes", "zeros"])
def test_an_old_checkpoints_index_runs_no_code(tmp_path, kind):
    run = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    index = run / "checkpoints" / "step-00000002" / ".metadata"
    held = {"call": MakesFolder(tmp_path / "ran"), "bytes": BytesStorageMetadata()}
    data = pickle.dumps(held[kind]) if kind in held else b""
    index.write_bytes(data.ljust(index.stat().st_size, b"\0"))
    assert_refused(run, r"\.metadata is no index of tensors")
    assert not (tmp_path / "ran").exists()


def test_a_resume_that_fails_in_its_first_step_leaves_the_run_finished(run, monkeypatch):
    train(TrainConfig(steps=3), run, resume=True)  # So that today's code has written model/.
    before = contents(run)
    monkeypatch.setattr("longreach.train.learner.Learner.step", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(TrainConfig(steps=4), run, resume=True)
    assert contents(run) == before


@pytest.mark.parametrize(
    "lines", [NESTED, MERGED, ["a1: &a1 [*a1]"]], ids=["list", "merge", "loop"]
)
def test_aliases_cannot_multiply_a_small_file(run, lines):
    lines, began = ["a0: &a0 {k: v}", *lines], time.process_time()
    (run / "config.yaml").write_text("\n".join(lines))
    assert_refused(run, r"config\.yaml.*not valid YAML")
    with pytest.raises(LongreachError, match="not valid YAML"):
        longreach.architecture(run / "config.yaml")
    assert isinstance(parse_settings([f"model={{{', '.join(lines)}}}"])["model"], str)
    assert time.process_time() - began < 1


def test_a_count_may_have_an_exponent_and_a_name_stays_text(tmp_path):
    (tmp_path / "run.yaml").write_text("steps: 1e3\ninit: 1e3\nmodel: {window: 2.5E2}")
    config = load_config(tmp_path / "run.yaml", parse_settings(["batch.length=1e2"]))
    assert (config.steps, config.init, config.batch.length) == (1000, "1e3", 100)
    assert longreach.preset("transformer-ls", **config.model) == longreach.preset(
        "transformer-ls", window=250
    )
    with pytest.raises(LongreachError, match=r"steps: .*integer"):
        load_config(None, {"steps": "1e-3"})
