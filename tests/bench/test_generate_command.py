import json

import pytest

from longreach.bench import generation
from tests.models import micro_model


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_REPEATED_TOKENS", 2)
    monkeypatch.setattr(generation, "_TASKS", {"prose": ("Once", "upon")})
    micro_model("mamba2").save(tmp_path)
    return tmp_path


def test_a_repeated_call_and_both_crowds_are_timed(cli, saved):
    result = cli("bench", "generate", saved, "--batch", "2", "--max-tokens", "3", "--json")
    figures = json.loads(result.out)
    assert figures.pop("hardware") and len(figures) == 4 and min(figures.values()) > 0


def test_a_model_accepts_all_of_its_own_drafts(cli, saved):
    result = cli("bench", "generate", saved, "--draft", saved, "--max-tokens", "14", "--json")
    row = json.loads(result.out)["prose"]
    assert row["tokens"] == 14 and row["acceptance"] == 1 and row["accepted"] == row["drafted"] > 0
