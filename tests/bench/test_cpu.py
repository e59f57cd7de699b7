import json
import shutil
import sys
from functools import partial

import pytest
import torch

from longreach.bench import cpu
from longreach.bench.cpu import llama_spec, mamba_specs
from longreach.bench.peers import transformers_model


def test_the_default_shapes_are_the_published_checkpoints():
    first, second = mamba_specs()
    # Mamba-1's checkpoint pads the same vocabulary to eight entries fewer.
    assert first.parameter_count() == 129_135_360 + 8 * 768
    assert second.parameter_count() == 128_989_632
    assert llama_spec().parameter_count() == 134_515_008


@pytest.fixture
def micro_shapes(monkeypatch):
    monkeypatch.setattr(cpu, "mamba_specs", partial(mamba_specs, width=32, depth=1, vocab_size=64))
    monkeypatch.setattr(cpu, "llama_spec", partial(llama_spec, heads=3, depth=1, vocab_size=64))
    monkeypatch.setattr(cpu, "matrix_rate", lambda device, dtype: 1e9)
    monkeypatch.setattr(cpu, "PREFILL_TOKENS", 128)
    monkeypatch.setattr(cpu, "TRAINED_TOKENS", 16)


def test_every_speed_stands_beside_its_ceiling_and_its_peer(cli, micro_shapes, monkeypatch):
    monkeypatch.setattr(cpu.llama_cpp, "PROGRAM", "no-such-program")
    result = cli("bench", "cpu", "--peer", "--json")
    rows = {(row["model"], row["work"]): row for row in json.loads(result.out)["results"]}
    works = "prefill", "prefill int8", "decode", "decode bf16", "decode int8", "train"
    assert list(rows) == [(m, w) for m in ("mamba", "mamba2", "llama") for w in works]
    weights = 32 * 128 + 64 * 34 + 2 * 64 + 64 * 32
    assert rows["mamba", "prefill"]["ceiling"] == pytest.approx(1e9 / (2 * weights))
    assert rows["mamba", "train"]["ceiling"] == pytest.approx(1e9 / (6 * (weights + 64 * 32)))
    for row in rows.values():
        assert row["share"] == pytest.approx(row["tokens_per_second"] / row["ceiling"])
        assert bool(row["peer"]) == (" " not in row["work"])


def test_the_peer_has_the_same_shapes():
    for spec in *mamba_specs(), llama_spec():
        with torch.device("meta"):
            assert transformers_model(spec).num_parameters() == spec.parameter_count()


def test_a_missing_peer_is_named_before_anything_is_timed(cli, micro_shapes, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setenv("PATH", "")
    result = cli("bench", "cpu", "--peer")
    assert result.code == 2 and "needs transformers" in result.err and "tokens/s" not in result.err


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama.cpp")
def test_llama_cpp_runs_every_shape_in_both_types(cli, micro_shapes, monkeypatch):
    monkeypatch.setattr(cpu, "mamba_specs", partial(mamba_specs, width=64, depth=1, vocab_size=64))
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = cli("bench", "cpu", "--peer", "--json")
    assert "transformers was not found" in result.err
    for row in json.loads(result.out)["results"]:
        assert bool(row["llama_cpp"]) == (row["work"] not in ("decode bf16", "train"))


@pytest.mark.skipif(sys.platform == "win32", reason="a shell script")
def test_a_failure_of_llama_cpp_is_passed_on(cli, micro_shapes, monkeypatch, tmp_path):
    (tmp_path / "llama-bench").write_text("#!/bin/sh\necho unknown architecture >&2; exit 1\n")
    (tmp_path / "llama-bench").chmod(0o755)
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("bench", "cpu", "--peer")
    assert result.code == 2 and "failed on mamba, and said: unknown architecture" in result.err
