"""Blocks with one layer or several mixers, and a model's multipliers, against their equations."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

import longreach
from longreach import LongreachError, ModelSpec
from longreach.layers import Context, base
from longreach.layers.mlp import FeedForward
from longreach.ops.backend import forced
from longreach.state import Sequences, Step
from longreach.testing import assert_close, check_contract, random_model

ATTENTION = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 8, "rope": {}}
MAMBA2 = {"kind": "mamba2", "heads": 2, "head_dim": 8, "state": 4}
MLP = {"kind": "mlp", "hidden": 24, "activation": "relu2"}
PARALLEL = {"kind": "parallel", "mixers": [MAMBA2, ATTENTION]}
SPEC = ModelSpec.parse(
    {
        "vocab_size": 257,
        "width": 16,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.4,
        "logit_multiplier": 0.5,
        "blocks": [{"ffn": MLP}, {"mixer": PARALLEL}, {"ffn": MLP}],
    }
)
IDS = torch.randint(256, (1, 9), generator=torch.Generator().manual_seed(0))


def test_a_users_layer_may_overwrite_its_input(kernel_device, monkeypatch):
    class Doubling(FeedForward):
        def forward(self, x, context):
            return super().forward(x.mul_(2), context)

    monkeypatch.setitem(base._LAYERS, longreach.spec.MLP, Doubling)
    model = random_model(SPEC.replace(blocks=SPEC.blocks[:1]))

    def gradients(model):
        return torch.autograd.grad(model(IDS).sin().sum(), list(model.parameters()))

    with forced("reference"):
        expected = gradients(deepcopy(model).double())
    for ours, exact in zip(gradients(model.to(kernel_device)), expected, strict=True):
        assert_close(ours, exact, "a gradient", 1e-4)


def test_logits_and_hidden_states_follow_the_equations():
    model = random_model(SPEC).double()
    first, middle, last = model.network.blocks
    context = Context(Step.whole(Sequences.equal(1, 9, "cpu"), 9))

    def normed(x, norm):
        return F.rms_norm(x, (16,), norm.weight, 1e-5)

    def mlp(x, block):
        hidden = normed(x, block.ffn_norm) @ block.ffn.in_proj.weight.T
        return x + 0.4 * hidden.clamp(min=0) ** 2 @ block.ffn.out_proj.weight.T

    table = model.network.embedding.weight
    streams = [mlp(3 * table[IDS[0]], first)]
    x = normed(streams[0], middle.mixer_norm)
    streams.append(streams[0] + 0.4 * sum(mixer(x, context) for mixer in middle.mixer.mixers))
    streams.append(mlp(streams[1], last))
    assert_close(torch.cat(model.hidden_states(IDS)), torch.stack(streams), "streams", 1e-12)
    logits = 0.5 * normed(streams[2], model.network.norm) @ table.T
    assert_close(model(IDS)[0], logits, "logits", 1e-12)


def test_hidden_states_are_zero_at_padding():
    model, mask = random_model(SPEC), torch.arange(9)[None] >= 2
    padded, alone = model.hidden_states(IDS, mask=mask)[-1], model.hidden_states(IDS[:, 2:])[-1]
    assert_close(padded[:, 2:], alone, "the tokens")
    assert not padded[:, :2].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [{}, {"objective": "diffusion", "block_size": 4}])
def test_they_keep_the_contract(settings, device):
    check_contract(SPEC.replace(**settings), device)


def test_they_are_saved_and_stretched(tmp_path):
    random_model(SPEC).save(tmp_path)
    spec = longreach.load(tmp_path, ntk_factor=2).spec
    assert spec.blocks[1].mixer.mixers[1].rope.ntk_factor == 2
    assert spec.with_ntk_factor(1) == SPEC


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({}, r"blocks\[0\].mixer: a block needs a mixer, an ffn or both"),
        (
            {"mixer": PARALLEL | {"mixers": [MAMBA2 | {"export_memory": "m"}] * 2}},
            r"blocks\[0\].mixer.mixers\[1\]: 'm' is exported twice",
        ),
    ],
)
def test_a_faulty_block_is_named(block, message):
    with pytest.raises(LongreachError, match=message):
        SPEC.replace(blocks=[block])


def test_a_spec_prints_in_a_line():
    assert repr(SPEC) == (
        f"ModelSpec('custom', parameters={SPEC.parameter_count()}, width=16, depth=3, "
        "objective='ar', layers={'mlp': 2, 'parallel': 1})"
    )
