"""Steps that are replayed from CUDA graphs, against steps that are launched."""

import copy
from dataclasses import dataclass

import pytest
import torch

from longreach.convert.layouts import Hybrid
from longreach.objectives import Batch, Loss, ModelInputs, NextToken, objective_for
from longreach.objectives.distillation import Alignment, Distillation
from longreach.testing import assert_close, random_model
from longreach.train.config import Optimizer, System
from longreach.train.graphs import padded, tree_leaves, tree_map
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
    inputs = objective.collate(batch(objective, 8, 20, 4), network.device)
    longer = padded(inputs, 32)
    assert (longer.step.sequences.count, longer.step.sequences.longest) == (4, 32)
    with torch.no_grad():
        assert_close(
            objective.loss(network, longer).terms,
            objective.loss(network, inputs).terms,
            "terms",
            1e-5,
        )


@dataclass(frozen=True)
class Aimed(ModelInputs):
    aims: dict


class Regression(NextToken):
    """An objective with tensors of its own, and a loss that is no cross-entropy."""

    def collate(self, batch, device):
        inputs = super().collate(batch, device)
        return Aimed(**vars(inputs), aims={"rows": (inputs.targets[:, None] / 60,), "power": 2})

    def loss(self, network, inputs):
        hidden = network(inputs.ids, inputs.step).hidden
        errors = (hidden - inputs.aims["rows"][0]) ** inputs.aims["power"]
        terms = inputs.weights * errors.mean(1)
        return Loss(terms.sum(), terms.detach(), {})


def test_a_graph_finds_every_tensor_of_any_objectives_inputs_in_one_order():
    objective = Regression()
    inputs = padded(objective.collate(batch(objective, 8, 20, 4), torch.device("cpu")), 32)
    tensors = [leaf for leaf in tree_leaves(inputs) if torch.is_tensor(leaf)]
    visited = []
    moved = tree_map(torch.Tensor, lambda t: visited.append(t) or t.to("meta"), inputs)
    assert [*map(id, visited)] == [*map(id, tensors)] and len(tensors) == 6
    assert moved.aims["rows"][0].is_meta and moved.step.sequences.cu_seqlens.is_meta
    assert [leaf for leaf in tree_leaves(moved) if type(leaf) is int] == [32, 1, 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_learner_minimises_an_objectives_own_loss(device):
    network, objective = random_model(micro_spec("sambay")).network.to(device), Regression()
    settings = Optimizer(learning_rate=1e-2)
    learner = Learner(network, objective, settings, System(graphs=True), length=32)
    for _ in range(5):
        documents = batch(objective, 8, 20, 4)
        with torch.no_grad():
            expected = objective.loss(network, objective.collate(documents, network.device)).total
        before = network.norm.weight.detach().clone()
        assert_close(learner.step([documents])["loss"], expected / 32, "the loss", 1e-4)
        assert network.norm.weight.abs().sum() < before.abs().sum()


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
@pytest.mark.parametrize(
    ("taught", "kind"), [(Alignment, "ar"), (Distillation, "ar"), (Distillation, "diffusion")]
)
def test_a_replayed_step_learns_from_a_teacher_as_a_cpu_does(taught, kind):
    def gradients(device, steps):
        teacher = random_model(micro_spec("transformer", vocab_size=257), seed=1).network.to(device)
        spec = Hybrid().student(teacher.spec)
        network = random_model(Hybrid().denoiser(spec) if kind == "diffusion" else spec).network
        objective = taught(objective_for(network.spec), teacher.requires_grad_(False))
        learner = Learner(
            network.to(device), objective, Optimizer(), System(graphs=True), length=32
        )
        torch.manual_seed(0)
        batches = [batch(objective, 32, 32)]
        for _ in range(steps):
            learner.accumulate(batches)
        return torch.cat(
            [w.grad.flatten().cpu() for w in network.parameters() if w.grad is not None]
        )

    assert_close(gradients("cuda", 4), gradients("cpu", 1), "the gradients", 1e-3)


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
