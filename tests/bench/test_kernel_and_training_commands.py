import json

import pytest
import torch

from longreach.bench import kernels
from longreach.bench.training import PEER_SHAPES
from longreach.objectives import block_diffusion
from longreach.testing import assert_close

MICRO = ["--size", "100k", "--batch", 2, "--length", 32, "--steps", 1, "--device", "cpu", "--json"]


@pytest.fixture(autouse=True)
def _known_ceilings(monkeypatch):
    monkeypatch.setattr(kernels, "copy_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(kernels, "matrix_rate", lambda device, dtype: 1e12)


def test_bench_kernels_times_both_passes_against_the_bytes_moved(cli):
    report = json.loads(cli("bench", "kernels", "--only", "conv", "--device", "cpu", "--json").out)
    [row] = report["kernels"]
    assert row["forward_ms"] > 0 and row["with_backward_ms"] > 0
    assert row["ceiling"]["forward_ms"] == pytest.approx(4 * 4096 * (2 * 512 + 5) / 1e6)
    assert row["peer"] is None


def test_bench_kernels_times_every_kind_of_attention(cli, monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_TOKENS", 8)
    monkeypatch.setattr(kernels, "milliseconds", lambda work, device: 1.0)
    table = cli("bench", "kernels", "--only", "attention", "--device", "cpu").out
    for kind in ("causal", "window", "multiplicative", "additive", "keep-window"):
        assert kind in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kernels", "--only", "fft"], "unknown kernel 'fft'"),
        (["kernels", "--peer", "--device", "cpu"], "need a GPU"),
        (["train", "--form", "half"], "unknown form 'half'"),
        (["train", "--arch", "sambay", "--peer", *MICRO], "transformers has no model like sambay"),
    ],
)
def test_what_cannot_be_timed_is_refused(cli, arguments, message):
    result = cli("bench", *arguments)
    assert result.code == 2 and message in result.err


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["causal attention", "window attention", "additive gate attention"]
)
def test_a_peer_computes_what_we_compute(name):
    [case] = [case for case in kernels.CASES if case.name == name]
    work = case.make(lambda *shape: torch.randn(shape, device="cuda").bfloat16(), 1, 512)
    ours, theirs = (call.run(*call.inputs) for call in (work.ours, work.peer()))
    assert_close(ours, theirs[0].transpose(0, 1), name, 1e-2)


def test_bench_train_reports_each_model_and_its_peer(cli):
    result = cli("bench", "train", "--arch", "transformer", "--peer", *MICRO)
    models = json.loads(result.out)["models"]
    assert [model["name"] for model in models] == ["transformer", "transformer, transformers"]
    for model in models:
        assert model["tokens_per_second"] == pytest.approx(64e3 / model["step_ms"])


def test_both_forms_of_diffusion_are_timed_on_the_same_batches(cli, monkeypatch):
    seen, blocks = {}, block_diffusion.BlockDiffusion.blocks

    def spy(objective, batch):
        seen.setdefault(type(objective), []).append([d.tolist() for d in batch.documents])
        return blocks(objective, batch)

    monkeypatch.setattr(block_diffusion.BlockDiffusion, "blocks", spy)
    forms = ["--form", "all-blocks,single-frontier"]
    result = cli("bench", "train", "--arch", "diffusion-attention", *forms, *MICRO)
    names = [model["name"] for model in json.loads(result.out)["models"]]
    assert names == ["diffusion-attention, all-blocks", "diffusion-attention, single-frontier"]
    assert seen[block_diffusion.AllBlocks] == seen[block_diffusion.SingleFrontier]


def test_the_peers_shapes_have_the_peers_sizes():
    for name, build in PEER_SHAPES.items():
        assert name.endswith(f"-{round(build(name).parameter_count() / 1e6)}m")
