from math import log
from pathlib import Path

import pytest
import torch

from longreach.network import Network, parameter_groups
from longreach.objectives import Batch, objective_for
from longreach.spec import default_learning_rate, preset_names
from tests.models import micro_spec

TEXT = torch.tensor(bytearray((Path(__file__).parents[2] / "LICENSE").read_bytes())).long()
CASES = [(name, "sp") for name in preset_names()] + [("sambay", "mup"), ("sambay", "mup++")]


@pytest.mark.parametrize(("name", "parameterization"), CASES)
def test_a_preset_lowers_its_loss_on_english_at_the_default_rate(name, parameterization):
    spec = micro_spec(name, parameterization=parameterization)
    network, objective = Network(spec), objective_for(spec)
    groups = parameter_groups(network, default_learning_rate(spec, 128), weight_decay=0.1)
    optimizer = torch.optim.AdamW(groups)

    def loss(text):
        batch = Batch(text.split(32), range(len(text) // 32))
        inputs = objective.collate(batch, network.device)
        return objective.loss(network, inputs).total / inputs.weights.sum()

    for text in TEXT[1024:2048].split(128):
        loss(text).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss(TEXT[4096:4608]) < 0.85 * log(spec.vocab_size)
