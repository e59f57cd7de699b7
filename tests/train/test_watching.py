"""What wandb and a notebook are told."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from longreach import LongreachError
from longreach.train import TrainConfig, train
from tests.train.children import StopAt
from tests.train.runs import column, micro_config


def logged(file):
    """The rows in an offline run's log, whose records follow headers of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = file.read_bytes(), 7
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        if items := Record.FromString(data[at + 7 : end]).history.item:
            yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}
        at = end


def test_wandb_gets_every_step_under_one_id_across_a_resume(text, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    run = tmp_path / "run"
    try:
        with pytest.raises(SystemExit):
            train(micro_config(text, steps=4, wandb="demo"), run, observer=StopAt(2))
        train(TrainConfig(), run, resume=True)
    finally:
        wandb.teardown()
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb' / 'id').read_text()}.wandb"}
    rows = [row for file in files for row in logged(file)]
    assert [(row["step"], row["loss"]) for row in rows] == [*enumerate(column(run, "loss"), 1)]
    result = json.loads((run / "result.json").read_text())
    assert rows[-1]["held_out/bits_per_byte"] == result["held_out"]["bits_per_byte"]


def test_a_missing_tracker_is_named_before_any_work(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(LongreachError, match=r"wandb is not installed.*longreach\[track\]"):
        train(micro_config(text, wandb=True), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_only_a_notebook_is_shown_progress_unasked(text, tmp_path, monkeypatch, capsys):
    train(micro_config(text, steps=1), tmp_path / "script")
    assert capsys.readouterr().out == ""
    display = Mock()
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    result = train(micro_config(text, steps=2), tmp_path / "notebook")
    shown = display.return_value.update.call_args.args[0]
    assert shown["text/plain"].startswith(f"2/2  loss {result.loss:.3f}")
    assert "2 steps of 5 × 16 tokens" in capsys.readouterr().out
