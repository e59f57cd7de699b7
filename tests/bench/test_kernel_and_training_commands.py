import json

import pytest

from longreach.bench.training import PEER_SHAPES


def test_bench_kernels_times_both_passes(cli):
    report = json.loads(cli("bench", "kernels", "--only", "conv", "--device", "cpu", "--json").out)
    [row] = report["kernels"]
    assert row["forward_ms"] > 0 and row["with_backward_ms"] > 0
    assert row["peer_ms"] is None


def test_an_unknown_kernel_is_refused(cli):
    result = cli("bench", "kernels", "--only", "fft")
    assert (result.code, "unknown kernel 'fft'" in result.err) == (2, True)


def test_bench_train_reports_each_model(cli):
    options = ["--size", "100k", "--batch", 2, "--length", 32, "--steps", 1, "--device", "cpu"]
    result = cli("bench", "train", "--arch", "mamba2,diffusion-hybrid", *options, "--json")
    models = json.loads(result.out)["models"]
    assert [model["name"] for model in models] == ["mamba2", "diffusion-hybrid"]
    for model in models:
        assert model["tokens_per_second"] == pytest.approx(64e3 / model["step_ms"])


def test_the_peers_shapes_have_the_peers_sizes():
    for name, build in PEER_SHAPES.items():
        assert name.endswith(f"-{round(build(name).parameter_count() / 1e6)}m")
