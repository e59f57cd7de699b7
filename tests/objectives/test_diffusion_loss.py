from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch

from longreach.errors import LongreachError
from longreach.objectives import Batch, objective_for
from longreach.spec import preset_names
from longreach.testing import assert_close, random_model
from tests.models import micro_model, micro_spec, without_repeats

CPU = torch.device("cpu")
EOS = 256
FORMS = ["all-blocks", "single-frontier"]


def batch_of(*lengths, ended=()):
    documents = [torch.randint(EOS, (length,)) for length in lengths]
    for index in ended:
        documents[index][-1] = EOS
    return Batch(documents, range(len(lengths)))


def gradient(model, loss):
    parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return dict(zip(dict(model.named_parameters()), parts, strict=True))


def log_probs(model, ids):
    return model(ids)[..., : model.spec.mask_token_id].log_softmax(-1)


@pytest.mark.parametrize("name", preset_names())
def test_all_blocks_equals_the_sum_of_single_frontier_passes(name):
    model = random_model(without_repeats(micro_spec(name, objective="diffusion"))).double()
    size, mask = model.spec.block_size, model.spec.mask_token_id
    batch = batch_of(14, 1, 6, ended=[2])
    objective = objective_for(model.spec, EOS)
    inputs = objective.collate(batch, CPU)
    total = objective.loss(model.network, inputs).total

    clean, noised = inputs.ids.chunk(2)
    expected = 0
    for start, end in inputs.step.sequences.spans():
        frontiers = range(start, end, size)
        passes = torch.full((len(frontiers), end - start), mask)
        for row, at in enumerate(frontiers):
            passes[row, : at - start + size] = torch.cat([clean[start:at], noised[at : at + size]])
        predicted = log_probs(model, passes)
        for place in range(start, end):
            if weight := inputs.weights[place].item():
                offset = place - start
                expected -= weight * predicted[offset // size, offset, clean[place]]

    assert_close(total, expected, "the loss", 1e-10)
    wanted = gradient(model, expected)
    for weight, actual in gradient(model, total).items():
        assert torch.allclose(actual, wanted[weight], rtol=1e-8, atol=1e-10), weight


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["diffusion-hybrid", "sambay"])
def test_the_kernels_give_float64s_loss_and_gradients(name, form):
    batch, results = batch_of(200, 1, 64, 77, ended=[1, 3]), []
    for device, dtype in ((CPU, torch.float64), (torch.device("cuda"), torch.float32)):
        model = micro_model(name, objective="diffusion", block_size=32).to(device, dtype)
        objective = objective_for(model.spec, EOS, form)
        inputs = objective.collate(batch, device)
        total = objective.loss(model.network, inputs).total
        results.append({"the loss": total} | gradient(model, total))
    for what, expected in results[0].items():
        assert_close(results[1][what], expected, what, 1e-3)


def test_single_frontier_is_one_term_of_all_blocks_times_their_number():
    model = micro_model("diffusion-hybrid").double()
    batch = Batch([torch.randint(EOS, (11,))] * 60, range(60))
    all_blocks, frontier = (objective_for(model.spec, EOS, form) for form in FORMS)
    every, one = all_blocks.collate(batch, CPU), frontier.collate(batch, CPU)
    with torch.no_grad():
        terms = all_blocks.loss(model.network, every).terms.view(60, 3, 4).sum(2)
        single = one.by_document(frontier.loss(model.network, one).terms)
    frontiers = one.step.positions[one.step.wanted.index][::4] // 4
    assert_close(single, 3 * terms[range(60), frontiers], "single-frontier losses", 1e-6)
    assert min(frontiers.bincount()) >= 12
    future = torch.arange(12) >= 4 * (frontiers[:, None] + 1)
    assert (one.ids.view(60, 12)[future] == model.spec.mask_token_id).all()


@torch.no_grad()
def test_the_mean_loss_is_the_mean_over_all_orders_of_revealing():
    model = micro_model("diffusion-mamba").double()
    tokens, losses = torch.randint(EOS, (4,)), []
    for order in permutations(range(4)):
        ids = torch.full((4, 4), model.spec.mask_token_id)
        for step, place in enumerate(order):
            ids[step + 1 :, place] = tokens[place]
        losses.append(-log_probs(model, ids)[range(4), order, tokens[list(order)]].sum())

    objective = objective_for(model.spec)
    inputs = objective.collate(Batch([tokens] * 1000, range(1000)), CPU)
    drawn = inputs.by_document(objective.loss(model.network, inputs).terms)
    assert abs(drawn.mean() - torch.stack(losses).mean()) < 3 * drawn.std() / 1000**0.5


@pytest.mark.parametrize("form", FORMS)
def test_any_split_into_micro_batches_gives_one_gradient(form):
    model = micro_model("diffusion-hybrid").double()
    objective, batch = objective_for(model.spec, EOS, form), batch_of(3, 61, 8, ended=[0])

    def loss(*members):
        part = Batch([batch.documents[i] for i in members], [batch.seeds[i] for i in members])
        return objective.loss(model.network, objective.collate(part, CPU)).total

    whole = gradient(model, loss(0, 1, 2))
    for name, actual in gradient(model, loss(2, 0) + loss(1)).items():
        assert_close(actual, whole[name], name, 1e-10)


def test_a_documents_blocks_cover_the_masked_counts_evenly():
    objective = objective_for(micro_spec("diffusion-mamba", block_size=8))
    weights = objective.blocks(batch_of(8 * 400)).weights
    counts = Counter((weights > 0).sum(1))
    assert sorted(counts) == list(range(1, 9))
    assert all(abs(count - 50) <= 3 for count in counts.values())
    assert np.allclose(weights.sum(1), 8)
    assert np.allclose((weights > 0).mean(0), 4.5 / 8, atol=0.08)


def test_mask_rates_clip_the_masked_counts():
    spec = micro_spec("diffusion-mamba", block_size=8)
    weights = objective_for(spec, mask_rates=(0.25, 0.75)).blocks(batch_of(800)).weights
    assert set((weights > 0).sum(1)) == {3, 4, 5, 6}


def test_an_ending_is_filled_with_scored_ends_and_a_cut_with_unscored_masks():
    spec = micro_spec("diffusion-mamba")
    objective, batch = objective_for(spec, EOS), batch_of(6, 6, ended=[0])
    blocks = objective.blocks(batch)
    assert blocks.clean[1, 1:].tolist() == [EOS] * 3
    assert blocks.noised[3, 2:].tolist() == [spec.mask_token_id] * 2
    assert blocks.weights.sum(1) == pytest.approx([4, 4, 4, 2])
    assert not blocks.weights[3, 2:].any()
    assert objective.target_count(batch) == 12


@pytest.mark.parametrize("form", FORMS)
def test_given_tokens_stay_visible_and_unscored(form):
    spec = micro_spec("diffusion-mamba")
    objective, document = objective_for(spec, EOS, form), torch.randint(EOS, (12,))
    answers = [torch.arange(12) >= 10, torch.zeros(12, dtype=torch.bool)]
    batch = Batch([document] * 2, [-1, 2**70], answers)
    inputs = objective.collate(batch, CPU)
    assert objective.target_count(batch) == 2
    assert inputs.by_document(inputs.weights).tolist() == [2, 0]
    assert torch.equal(inputs.ids[-24:-14], document[:10])
    assert torch.equal(inputs.ids[-12:], document)


def test_next_token_scores_only_the_answer():
    model = micro_model("transformer").double()
    objective, document = objective_for(model.spec), torch.randint(EOS, (7,))
    batch = Batch([document], [0], [torch.arange(7) >= 5])
    expected = -log_probs(model, document[None])[0, [4, 5], document[5:]].sum()
    assert_close(
        objective.loss(model.network, objective.collate(batch, CPU)).total, expected, "loss", 1e-10
    )
    assert objective.target_count(batch) == 2


@pytest.mark.parametrize(
    ("settings", "cause"), [({"form": "frontier"}, "form"), ({"mask_rates": (0.8, 0.3)}, "0.8")]
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(LongreachError, match=cause):
        objective_for(micro_spec("diffusion-mamba"), **settings)
