"""The files under examples/, which the manual shows."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from longreach import architecture, load
from longreach.cli.plugins import load_plugin
from longreach.testing import check_contract, random_model

EXAMPLES = Path(__file__).parents[1] / "examples"
PLUGINS = [EXAMPLES / "gated_average.py", EXAMPLES / "output_gate.py"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [{}, {"objective": "diffusion", "block_size": 4}], ids=str)
@pytest.mark.parametrize("file", ["hybrid.yaml", "own_mixers.yaml"])
def test_an_example_keeps_the_contract(file, settings, device):
    for plugin in PLUGINS:
        load_plugin(plugin)
    check_contract(architecture(EXAMPLES / file, width=32, window=6, **settings), device)


@pytest.mark.parametrize(
    ("file", "objective"),
    [("hybrid.yaml", "ar"), ("own_mixers.yaml", "ar"), ("own_mixers.yaml", "diffusion")],
)
def test_an_example_trains_and_generates(cli, tmp_path, file, objective):
    plugins, run = [f"--plugin={plugin}" for plugin in PLUGINS], tmp_path / "run"
    settings = ["model.width=32", "batch.rows=4", "batch.length=32", "data.max_tokens=20000"]
    trained = cli(
        *[*plugins, "train", "--arch", EXAMPLES / file, "--objective", objective, "--out", run],
        *["--steps", 12, *(f"--set={setting}" for setting in settings)],
    )
    assert trained.code == 0, trained.err
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert last["held_out"]["loss"] < 0.9 * first["loss"]
    generated = cli(*plugins, "generate", run, "--max-tokens", 5, "--seed", 0, "--json")
    assert len(json.loads(generated.out)["token_ids"]) == 5


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_a_loop_of_ones_own_lowers_the_loss_and_saves(tmp_path, monkeypatch, objective):
    arguments = [EXAMPLES.parent / "LICENSE", tmp_path, "--objective", objective, "--steps", 4]
    monkeypatch.setattr("sys.argv", ["own_loop.py", *map(str, arguments)])
    losses = runpy.run_path(str(EXAMPLES / "own_loop.py"), run_name="__main__")["losses"]
    assert losses[-1] < 0.9 * losses[0]
    assert load(tmp_path).spec.objective == objective


def test_the_gated_average_runs_both_ways_in_a_diffusion_block(tmp_path):
    load_plugin(PLUGINS[0])
    (tmp_path / "alone.yaml").write_text("blocks: [mixer: gated-average]")
    spec = architecture(tmp_path / "alone.yaml", width=8, objective="diffusion", block_size=8)
    ids = torch.arange(16).repeat(2, 1)
    ids[1, 8 + 5] = 99
    before, after = random_model(spec)(ids)
    assert ((before - after).abs().amax(1) > 1e-5).tolist() == [False] * 8 + [True] * 8


def test_a_plugin_may_also_be_imported(monkeypatch):
    load_plugin(PLUGINS[0])
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, "gated_average", raising=False)
    imported = import_module("gated_average")
    spec = architecture(EXAMPLES / "gated_average.yaml", width=32)
    assert type(spec.blocks[0].mixer) is imported.GatedAverage


@pytest.mark.parametrize("command", [["inspect", "sambay"], ["bench", "train"]])
def test_a_plugin_after_the_command_is_told_its_place(cli, command):
    result = cli(*command, "--plugin", PLUGINS[0])
    assert (result.code, len(result.err.splitlines())) == (2, 1)
    assert f"longreach --plugin FILE.py {command[0]} ..." in result.err
    assert "No such option" in cli(*command, "--plug-in", PLUGINS[0]).err


def test_a_kind_is_known_only_through_its_plugin(cli, tmp_path):
    file, plugin = tmp_path / "mine.yaml", tmp_path / "idle.py"
    file.write_text("width: 8\nblocks: [mixer: idle]")
    plugin.write_text(
        "from longreach.extend import MixerSpec\n"
        "class Idle(MixerSpec):\n"
        "    kind: str = 'idle'\n"
        "    def parameter_count(self, site): return 5\n"
    )
    refused = cli("inspect", file)
    assert refused.code == 2
    assert "mine.yaml:2" in refused.err and "--plugin" in refused.err
    found = json.loads(cli("--plugin", plugin, "inspect", file, "--json").out)
    assert found["blocks"][0]["mixer"]["parameters"] == 5


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "broken.py is not a file"),
        ("x = 1\nimport absent_module", "broken.py:2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
        (
            "from longreach.extend import MixerSpec\nclass Mine(MixerSpec):\n kind: str = 'gmu'",
            "broken.py:2: LongreachError: the kind 'gmu' already names GatedMemory",
        ),
    ],
)
def test_a_broken_plugin_gets_one_message(cli, tmp_path, code, message):
    if code:
        (tmp_path / "broken.py").write_text(code)
    result = cli("--plugin", tmp_path / "broken.py", "inspect", "sambay")
    assert result.code == 2
    assert message in result.err
