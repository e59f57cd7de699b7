import copy

import pytest
import torch

from longreach import LongreachError
from longreach.network import Network
from longreach.network.matrices import matrix_rows
from longreach.objectives import Batch, NextToken
from longreach.spec import RotarySSD, preset_names
from longreach.testing import random_model
from longreach.train import train
from longreach.train.config import Optimizer, System
from longreach.train.learner import Learner
from tests.models import micro_spec, without_repeats
from tests.train.children import StopAt
from tests.train.runs import assert_same_run, hybrid, micro_config

# The rows of (z, x, B, C, δ), of (q, k, v) and of (gate, up).
SEPARATE = {
    "blocks.0.mixer.in_proj.weight": [16, 16, 4, 4, 2],
    "blocks.0.mixer.out_proj.weight": [16],
    "blocks.1.mixer.in_proj.weight": [16, 8, 8],
    "blocks.1.mixer.out_proj.weight": [16],
    "blocks.1.ffn.in_proj.weight": [24, 24],
    "blocks.1.ffn.out_proj.weight": [16],
}


def test_muon_steps_as_torchs_does_on_separate_matrices_beside_adamw():
    network = random_model(hybrid()).network
    settings = Optimizer(kind="muon", learning_rate=0.01, clip=0)
    learner = Learner(network, NextToken(), settings, System())
    parts = {
        name: [part.clone() for part in w.detach().split(SEPARATE.get(name, len(w)))]
        for name, w in network.named_parameters()
    }
    matrices = [part for name in SEPARATE for part in parts[name]]
    others = [parts[name][0] for name in parts if name not in SEPARATE]
    muon = torch.optim.Muon(matrices, 0.005, 0.1, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.AdamW(others, 0.005, (0.9, 0.95), weight_decay=0.1)
    for _ in range(3):
        learner.step([Batch([torch.randint(256, (33,))], [0])], 0.5)
        for name, weight in network.named_parameters():
            grads = weight.grad.split([len(part) for part in parts[name]])
            for part, grad in zip(parts[name], grads, strict=True):
                part.grad = grad.clone()
        muon.step()
        adam.step()
    torch.testing.assert_close(network.state_dict(), {n: torch.cat(p) for n, p in parts.items()})


@pytest.mark.parametrize("name", preset_names())
def test_every_presets_fused_projections_are_taken_apart(name):
    network = Network(without_repeats(micro_spec(name)))
    found = matrix_rows(network.blocks)
    assert all(sum(rows) == len(weight) for weight, rows in found.items())
    for block, spec in zip(network.blocks, network.spec.blocks, strict=True):
        for role, layer in spec.layers().items():
            fused = getattr(getattr(block, role), "in_proj", None)
            if fused and layer.kind not in ("gmu", "cross-attention"):
                assert len(found[fused.weight]) > 1 or layer.activation == "relu2", layer.kind


def test_a_rotary_ssds_gate_is_a_matrix_of_its_own():
    mixer = RotarySSD(heads=2, head_dim=8, state=4, output_gate=True)
    network = Network(hybrid().replace(blocks=[{"mixer": mixer}]))
    weight = network.get_parameter("blocks.0.mixer.in_proj.weight")
    assert matrix_rows(network.blocks)[weight] == [16, 8, 8, 16, 2]


def test_a_muon_run_resumes_with_its_momentum_but_not_under_adamw(text, tmp_path):
    config = micro_config(text, optimizer__kind="muon", steps=3)
    train(config, tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        train(config, tmp_path / "run", observer=StopAt(1))
    with pytest.raises(LongreachError, match=r"started with optimizer\.kind"):
        train(config.overridden({"optimizer.kind": "adamw"}), tmp_path / "run", resume=True)
    train(config, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_the_last_matching_pattern_scales_a_weights_step(kind):
    start, batch = random_model(hybrid()).network, Batch([torch.randint(256, (33,))], [0])

    def changes(scales):
        settings = Optimizer(kind=kind, learning_rate=0.01, clip=0, rate_scales=scales)
        learner = Learner(copy.deepcopy(start), NextToken(), settings, System())
        learner.step([batch])
        return {n: w - start.get_parameter(n) for n, w in learner.network.named_parameters()}

    scaled = changes({"*": 0, "*.mixer.*": 1, "blocks.1.mixer.*": 0.25})
    for name, change in changes({}).items():
        scale = 0.25 if "1.mixer." in name else ".mixer." in name
        torch.testing.assert_close(scaled[name], scale * change, atol=1e-6, rtol=1e-4)
