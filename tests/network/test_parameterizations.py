"""Expected values are written out from the SambaY paper's table."""

from math import sqrt
from typing import ClassVar, Literal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import longreach
from longreach import LongreachError, Model, preset
from longreach.extend import FeedForwardSpec, Layer, implements
from longreach.network import Network, parameter_groups
from longreach.spec import default_learning_rate
from longreach.testing import random_model


def spec_under(kind, name="sambay-da", width=64, depth=8, tied=False):
    """Twice the base width, and four times the base depth."""
    scaling = {"kind": kind, "base_width": width // 2, "base_depth": max(depth // 4, 1)}
    return preset(name, width=width, depth=depth, parameterization=scaling, tie_embeddings=tied)


def recipe(network):
    """Each parameter's learning rate and weight decay by name, for a base rate of 1."""
    optimizer = torch.optim.AdamW(parameter_groups(network, 1.0, 0.1))
    names = {weight: name for name, weight in network.named_parameters()}
    return {
        names[weight]: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }


@pytest.mark.parametrize("name", ["phi4-mini-flash", "sambay-2"])
@pytest.mark.parametrize(
    ("kind", "hidden", "other"),
    [("sp", (1, 0.1), (1, 0.1)), ("mup", (0.5, 0.1), (1, 0.1)), ("mup++", (0.25, 0.1), (0.5, 0))],
)
def test_learning_rates_and_decay(name, kind, hidden, other):
    network = Network(spec_under(kind, name))
    assert recipe(network) == {
        path: hidden if path.endswith("_proj.weight") else other
        for path, _ in network.named_parameters()
    }


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["sp", "mup", "mup++"])
def test_initial_values(kind, tied):
    spec = spec_under(kind, width=128, tied=tied)
    papers = preset("sambay", depth=8, parameterization=kind).parameterization
    network = Network(spec.replace(parameterization=papers))
    for path, weight in network.blocks.named_parameters():
        if path.endswith("_proj.weight"):
            expected = 0.02 if kind == "sp" else 1 / sqrt(3 * weight.shape[1])
            if "out_proj" in path and (kind == "sp" or tied):
                expected /= sqrt(2 * 8)
            assert weight.std().item() == pytest.approx(expected, rel=0.06), path
    assert network.embedding.weight.std().item() == pytest.approx(0.02 if tied else 1e-4, rel=0.03)
    if not tied:
        expected = 0.02 if kind == "sp" else 0
        assert network.head.weight.std().item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "residual", "logit", "attention"),
    [("sp", 1, 1, 1 / 4), ("mup", 1, 0.5, sqrt(128) / 16), ("mup++", 0.5, 0.5, sqrt(128) / 16)],
)
@torch.no_grad()
def test_multipliers_act_and_are_saved(kind, residual, logit, attention, tmp_path):
    spec = spec_under(kind, "transformer", depth=2)
    blocks = [block.replace(mixer=block.mixer.replace(rope=None)) for block in spec.blocks]
    random_model(spec.replace(blocks=blocks)).save(tmp_path)
    model = longreach.load(tmp_path).double()
    assert model.spec.parameterization == spec.parameterization
    network, ids = model.network, torch.randint(257, (9,))

    def norm(x, module):
        return F.rms_norm(x, [64], module.weight, 1e-5)

    x = network.embedding(ids)
    for block in network.blocks:
        heads = block.mixer.in_proj(norm(x, block.mixer_norm)).view(9, 8, 16).transpose(0, 1)
        mixed = F.scaled_dot_product_attention(
            *heads.split([4, 2, 2]), is_causal=True, scale=attention, enable_gqa=True
        )
        x = x + residual * block.mixer.out_proj(mixed.transpose(0, 1).flatten(1))
        gate, up = block.ffn.in_proj(norm(x, block.ffn_norm)).chunk(2, -1)
        x = x + residual * block.ffn.out_proj(F.silu(gate) * up)
    torch.testing.assert_close(model(ids[None])[0], logit * network.head(norm(x, network.norm)))


def test_only_narrow_models_start_wider_than_usual():
    narrow = Network(preset("transformer", depth=2, width=192, tie_embeddings=False))
    assert narrow.embedding.weight.std().item() == pytest.approx(0.04, rel=0.02)
    assert narrow.blocks[0].ffn.in_proj.weight.std().item() == pytest.approx(0.04, rel=0.02)
    assert narrow.spec.parameterization.initial_deviation(1024) == 0.02


class Assorted(FeedForwardSpec):
    kind: Literal["assorted"] = "assorted"

    def parameter_count(self, site):
        return 616


@implements(Assorted)
class AssortedWeights(Layer):
    roles: ClassVar = {"matrix": "hidden", "gate.weight": "other"}

    def __init__(self, spec, site):
        super().__init__()
        self.matrix, self.table = (nn.Parameter(torch.ones(8, 8)) for _ in range(2))
        self.experts = nn.Parameter(torch.ones(4, 8, 8))
        self.frozen = nn.Parameter(torch.ones(8), requires_grad=False)
        self.depthwise = nn.Conv1d(8, 8, 3, groups=8, bias=False)
        self.dense = nn.Conv1d(8, 8, 3, bias=False)
        self.gate = nn.Linear(8, 1, bias=False)
        nn.init.zeros_(self.gate.weight)


def assorted_spec():
    spec = spec_under("mup", "transformer", depth=2)
    return spec.replace(blocks=[spec.blocks[0].replace(ffn=Assorted())])


def test_a_users_layer_has_roles_by_shape_or_by_declaration():
    network = Network(assorted_spec())
    rates = {k.split("ffn.")[1]: lr for k, (lr, _) in recipe(network).items() if ".ffn." in k}
    hidden = dict.fromkeys(["matrix", "experts", "dense.weight"], 0.5)
    assert rates == hidden | dict.fromkeys(["table", "depthwise.weight", "gate.weight"], 1)
    assert not network.blocks[0].ffn.gate.weight.any()


@pytest.mark.parametrize(
    ("roles", "message"),
    [({"matrx": "hidden"}, "names 'matrx', not a parameter"), ({"matrix": "hiden"}, "'hidden'")],
)
def test_a_wrong_declaration_is_refused(roles, message, monkeypatch):
    monkeypatch.setattr(AssortedWeights, "roles", roles)
    with pytest.raises(LongreachError, match=message):
        Model(assorted_spec())


def test_sharded_parameters_keep_their_groups():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, init_device_mesh

    network = Network(spec_under("mup++"))
    expected = recipe(network)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = init_device_mesh("cpu", (1,))
        for module in [*network.blocks, network]:
            fully_shard(module, mesh=mesh)
        assert all(isinstance(weight, DTensor) for weight in network.parameters())
        assert recipe(network) == expected
    finally:
        torch.distributed.destroy_process_group()


def test_the_default_rate_falls_with_width_unless_mup_carries_it():
    def rate(kind, width, tokens=2**14):
        spec = preset("transformer", depth=2, width=width, parameterization=kind)
        return default_learning_rate(spec, tokens)

    assert rate("sp", 4096) < rate("sp", 1024) < rate("sp", 128)
    assert rate("mup", 4096) == rate("mup", 128)
    assert rate("sp", 128, 2**10) < rate("sp", 128) < rate("sp", 128, 2**22)
    with pytest.raises(LongreachError, match="at least one token"):
        rate("sp", 128, 0)
