"""Distillation as a setting of `train`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from longreach import LongreachError, Model, load
from longreach.spec import Mamba2
from longreach.testing import random_model
from longreach.text import ByteTokenizer
from longreach.train import TrainConfig, train
from tests.train.children import StopAt
from tests.train.runs import assert_same_run, column, hybrid, micro_config, weights


@pytest.fixture
def teacher(tmp_path):
    random_model(hybrid()).save(tmp_path / "teacher")
    return str(tmp_path / "teacher")


def test_a_student_nears_its_teacher(cli, text, teacher, tmp_path):
    def divergence(steps):
        settings = {"steps": steps, "teacher__model": teacher, "optimizer__learning_rate": 0.02}
        train(micro_config(text, **settings), out := tmp_path / str(steps))
        result = cli("eval", out, "--task", "kl", "--teacher", teacher, "--data", text, "--json")
        return json.loads(result.out)["kl"]

    assert 0 < divergence(30) < 0.7 * divergence(1)


def test_a_model_has_nothing_to_learn_from_itself(text, teacher, tmp_path):
    train(
        micro_config(text, arch=None, init=teacher, teacher__model=teacher, steps=1),
        tmp_path / "run",
    )
    assert column(tmp_path / "run", "loss") == pytest.approx([0], abs=1e-6)


def test_matching_mixers_trains_the_new_ones_alone(text, teacher, tmp_path):
    first, second = hybrid().blocks
    blocks = [first, second.replace(mixer=Mamba2(heads=2, head_dim=8, state=4))]
    (student := random_model(hybrid().replace(blocks=blocks))).save(tmp_path / "student")
    settings = {"init": str(tmp_path / "student"), "teacher__model": teacher, "steps": 2}
    train(micro_config(text, arch=None, teacher__match="mixers", **settings), tmp_path / "run")
    before, after = student.network.state_dict(), weights(tmp_path / "run")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("blocks.1.mixer.")}


def test_a_teacher_may_move_but_not_change(cli, text, teacher, tmp_path):
    config, run = micro_config(text, teacher__model=teacher), tmp_path / "run"
    train(config, tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        train(config, run, observer=StopAt(3))
    moved, resume = Path(teacher).rename(tmp_path / "moved"), ("train", "--resume", "--out", run)
    with pytest.raises(LongreachError, match=r"teacher does not exist.*--teacher"):
        train(TrainConfig(), run, resume=True)
    for other in (teacher, tmp_path / "other"):
        random_model(hybrid(), seed=1).save(other)
        result = cli(*resume, "--teacher", other)
        assert result.code == 2 and f"{other} has other weights" in result.err
    assert cli(*resume, "--teacher", moved, "--no-sample").code == 0
    assert_same_run(run, tmp_path / "unbroken")


def test_a_run_in_the_third_format_keeps_its_teacher_and_its_context(teacher, tmp_path):
    samples = Path(__file__).parents[1] / "samples"
    run = shutil.copytree(samples / "run-v3", tmp_path / "run")
    longer = TrainConfig(steps=3)
    with pytest.raises(LongreachError, match="has other weights"):
        train(longer.overridden({"teacher.model": teacher}), run, resume=True)
    result = train(longer.overridden({"teacher.model": str(samples / "run-v2")}), run, resume=True)
    assert result.loss == pytest.approx(0.384999, rel=1e-3)
    assert load(run).stated_context == 48


def test_a_teacher_with_another_tokenizer_is_refused(cli, text, teacher, tmp_path):
    Model(hybrid(), ByteTokenizer(end_of_text=False)).save(other := tmp_path / "other")
    with pytest.raises(LongreachError, match="another tokenizer"):
        train(micro_config(text, teacher__model=str(other)), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    result = cli("eval", teacher, "--task", "kl", "--teacher", other, "--data", text)
    assert result.code == 2 and "another tokenizer" in result.err
