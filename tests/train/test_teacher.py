"""Distillation as a setting of `train`."""

import json

import pytest
import torch

from longreach import LongreachError, Model
from longreach.spec import Mamba2
from longreach.testing import random_model
from longreach.text import ByteTokenizer
from longreach.train import train
from tests.train.runs import column, hybrid, micro_config, weights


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


def test_a_teacher_with_another_tokenizer_is_refused(cli, text, teacher, tmp_path):
    Model(hybrid(), ByteTokenizer(end_of_text=False)).save(other := tmp_path / "other")
    with pytest.raises(LongreachError, match="another tokenizer"):
        train(micro_config(text, teacher__model=str(other)), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    result = cli("eval", teacher, "--task", "kl", "--teacher", other, "--data", text)
    assert result.code == 2 and "another tokenizer" in result.err
