import json

import pytest

from longreach.bench.cpu import mamba_specs


def test_the_default_shapes_are_the_published_checkpoints():
    first, second = mamba_specs()
    # Mamba-1's checkpoint pads the same vocabulary to eight entries fewer.
    assert first.parameter_count() == 129_135_360 + 8 * 768
    assert second.parameter_count() == 128_989_632


def test_every_speed_stands_beside_its_ceiling(cli, monkeypatch):
    monkeypatch.setattr("longreach.bench.cpu.matrix_rate", lambda device, dtype: 1e9)
    result = cli("bench", "cpu", "--width", 32, "--depth", 1, "--vocab-size", 64, "--json")
    rows = {(row["model"], row["work"]): row for row in json.loads(result.out)["results"]}
    assert list(rows) == [
        (m, w) for m in ("mamba", "mamba2") for w in ("prefill", "decode", "train")
    ]
    weights = 32 * 128 + 64 * 34 + 2 * 64 + 64 * 32
    assert rows["mamba", "prefill"]["ceiling"] == pytest.approx(1e9 / (2 * weights))
    assert rows["mamba", "train"]["ceiling"] == pytest.approx(1e9 / (6 * (weights + 64 * 32)))
    for row in rows.values():
        assert row["share"] == pytest.approx(row["tokens_per_second"] / row["ceiling"])


def test_a_width_that_heads_cannot_fill_is_refused(cli):
    result = cli("bench", "cpu", "--width", 100)
    assert result.code == 2 and "multiple of 32" in result.err
