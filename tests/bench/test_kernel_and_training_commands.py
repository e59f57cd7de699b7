import json

import pytest
import torch

from longreach.bench import kernels
from longreach.bench.plain_llama import PlainLlama, llama_layers
from longreach.bench.training import PEER_SHAPES
from longreach.objectives import Batch, NextToken, block_diffusion
from longreach.spec import ModelSpec
from longreach.testing import assert_close, random_model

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


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("tied", [False, True])
def test_the_plain_llama_computes_what_ours_does(tied, uncompiled):
    mixer = {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 8, "rope": {}}
    blocks = [{"mixer": mixer, "ffn": {"kind": "mlp", "hidden": 24}}] * 2
    shape = {"width": 16, "vocab_size": 256, "tie_embeddings": tied}
    spec = ModelSpec.parse(shape | {"blocks": blocks})
    network, plain = random_model(spec).network, PlainLlama(spec, *llama_layers(spec))
    ours = [network.embedding.weight]
    for block in network.blocks:
        parts = block.mixer_norm, block.mixer, block.ffn_norm, block.ffn
        ours += [weight for part in parts for weight in part.parameters()]
    ours += [network.norm.weight, *network.head.parameters()]
    for theirs, weight in zip(plain.parameters(), ours, strict=True):
        theirs.data = weight.data
    ids = torch.randint(256, (2, 9))
    inputs = NextToken().collate(Batch(list(ids), [0, 0]), ids.device)
    assert_close(plain(ids), NextToken().loss(network, inputs).total / 16, "the loss", 1e-5)
    for other in ({"qk_norm": True}, {"window": 4}, {"rope": {"fraction": 0.5}}):
        unlike = [blocks[0], blocks[0] | {"mixer": mixer | other}]
        assert llama_layers(ModelSpec.parse(shape | {"blocks": unlike})) is None


@pytest.mark.parametrize(
    ("arch", "peer"), [("transformer", "compiled torch"), ("mamba", "transformers")]
)
def test_bench_train_reports_each_model_and_its_peer(arch, peer, cli, uncompiled):
    result = cli("bench", "train", "--arch", arch, "--peer", *MICRO)
    models = json.loads(result.out)["models"]
    assert [model["name"] for model in models] == [arch, f"{arch}, {peer}"]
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
