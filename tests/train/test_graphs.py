"""Steps that are replayed from CUDA graphs, against steps that are launched."""

import copy

import pytest
import torch

from longreach.objectives import Batch, objective_for, score
from longreach.testing import assert_close, random_model
from longreach.train.config import Optimizer, System
from longreach.train.graphs import padded
from longreach.train.learner import Learner
from tests.models import micro_spec

CASES = [
    ("sambay", "ar", "all-blocks"),
    ("cheems", "ar", "all-blocks"),
    ("jamba", "ar", "all-blocks"),
    ("diffusion-hybrid", "diffusion", "all-blocks"),
    ("diffusion-hybrid", "diffusion", "single-frontier"),
]
every_case = pytest.mark.parametrize(("name", "kind", "form"), CASES)


def batch(objective, *lengths):
    documents = [torch.randint(60, (length + objective.overlap,)) for length in lengths]
    return Batch(documents, torch.randint(2**31, (len(lengths),)).tolist())


@every_case
def test_padding_the_documents_changes_no_loss(name, kind, form):
    network = random_model(micro_spec(name, objective=kind)).network
    objective = objective_for(network.spec, form=form)
    problem = objective.pose(batch(objective, 8, 20, 4), network.device)
    longer = padded(problem, 32)
    assert (longer.step.sequences.count, longer.step.sequences.longest) == (4, 32)
    with torch.no_grad():
        assert_close(score(network, longer).terms, score(network, problem).terms, "terms", 1e-5)


@pytest.mark.gpu
@every_case
def test_replayed_steps_have_the_gradients_of_launched_ones(name, kind, form, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    network = random_model(micro_spec(name, objective=kind)).network.cuda()
    objective = objective_for(network.spec, form=form)
    graphed, launched = (
        Learner(copy.deepcopy(network), objective, Optimizer(learning_rate=1e-3), system, length=64)
        for system in (System(graphs=True), System())
    )
    for lengths in [(16, 48, 64), (8, 8, 48, 64), (64, 56, 8), (24, 40, 32, 32), (64, 8, 56)]:
        batches = [batch(objective, *lengths), batch(objective, 64, 64)]
        launched.network.load_state_dict(graphed.network.state_dict())
        found, expected = (learner.step(batches) for learner in (graphed, launched))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
        pairs = zip(graphed.network.named_parameters(), launched.network.parameters(), strict=True)
        for (label, ours), theirs in pairs:
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5, msg=label)
    # A single frontier scores one block a document, so three and four of them differ in shape.
    assert len(replays) == (4 if form == "single-frontier" else 6)


@pytest.mark.gpu
def test_a_layer_that_waits_for_the_device_trains_without_graphs(caplog):
    network = random_model(micro_spec("transformer")).network.cuda()
    network.norm.register_forward_hook(lambda norm, inputs, out: out[0].sum().item() and None)
    objective = objective_for(network.spec)
    learner = Learner(network, objective, Optimizer(learning_rate=1e-2), System(graphs=True))
    same = [batch(objective, 32)]
    losses = [learner.step(same)["loss"].item() for _ in range(5)]
    assert losses == sorted(losses, reverse=True)
    assert "training runs without CUDA graphs" in caplog.text
