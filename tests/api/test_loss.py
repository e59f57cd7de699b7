from itertools import permutations

import pytest
import torch
from torch.nn import functional as F

import longreach
from longreach import LongreachError
from longreach.objectives import Batch, objective_for
from longreach.testing import assert_close
from longreach.train.config import Optimizer, System
from longreach.train.learner import Learner
from tests.interop.checkpoints import IDS, reference_model
from tests.models import micro_model

OBJECTIVES = ["ar", "diffusion"]
PADDED = torch.arange(19) < torch.tensor([[19], [11]])


@pytest.mark.parametrize(
    ("labels", "mask"),
    [
        (None, None),
        (IDS.masked_fill(IDS % 3 == 0, -100), None),
        (IDS.flip(1), None),
        (IDS.masked_fill(~PADDED, -100), PADDED),
    ],
)
def test_a_llamas_loss_and_gradient_are_transformers(tmp_path, labels, mask):
    theirs = reference_model("llama biased tied")
    theirs.save_pretrained(tmp_path)
    model = longreach.load(tmp_path)
    found = model.loss(IDS, labels, mask=mask)
    expected = theirs(IDS, attention_mask=mask, labels=IDS if labels is None else labels).loss
    (found + expected).backward()
    torch.testing.assert_close(found, expected)
    gradients = model.network.embedding.weight.grad, theirs.get_input_embeddings().weight.grad
    assert_close(*gradients, "the embedding's gradient", 1e-4)


@torch.no_grad()
def test_diffusions_loss_is_the_mean_over_orders_of_revealing_the_scored_tokens():
    model = micro_model("diffusion-hybrid").double()
    mask_id, ids = model.spec.mask_token_id, torch.randint(256, (8,))
    scored = [[1, 3], [4, 5, 7]]
    expected = 0
    for places in scored:
        orders = list(permutations(places))
        for order in orders:
            for known, place in enumerate(order):
                noised = ids.index_fill(0, torch.tensor(order[known:]), mask_id)
                logits = model(noised[None])[0, place, :mask_id]
                expected += F.cross_entropy(logits, ids[place]) / len(orders) / 5
    labels = ids.index_fill(0, torch.tensor([0, 2, 6]), -100)
    drawn = torch.stack([model.loss(ids.repeat(100, 1), labels.repeat(100, 1)) for _ in range(10)])
    error = drawn.std() / 10**0.5
    assert abs(drawn.mean() - expected) < 3 * error < 0.01 * expected


def test_one_scored_token_a_block_makes_diffusions_loss_and_gradient_exact():
    model = micro_model("diffusion-hybrid").double()
    mask_id, ids = model.spec.mask_token_id, torch.randint(256, (1, 12))
    labels, expected = torch.full_like(ids, -100), 0
    for place in (2, 4, 11):
        labels[0, place] = ids[0, place]
        logits = model(ids.index_fill(1, torch.tensor(place), mask_id))[0, place, :mask_id]
        expected += F.cross_entropy(logits, ids[0, place]) / 3
    found, weights = model.loss(ids, labels), list(model.parameters())
    torch.testing.assert_close(
        (found, torch.autograd.grad(found, weights)),
        (expected, torch.autograd.grad(expected, weights)),
    )


@torch.no_grad()
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_padding_and_packing_give_one_loss_and_a_seed_fixes_the_noise(objective):
    model = micro_model("sambay", objective=objective)
    expected = model.loss(IDS[PADDED][None], cu_seqlens=torch.tensor([0, 19, 19, 30]), seed=1)
    left = torch.stack([IDS[0], IDS[1].roll(8)])
    for ids, mask in ((IDS, PADDED), (left, PADDED.flip(1))):
        torch.testing.assert_close(model.loss(ids, mask=mask, seed=1), expected)
    assert (model.loss(IDS) == model.loss(IDS)) == (objective == "ar")


def test_the_value_and_the_gradient_are_the_trainers_with_an_auxiliary_loss():
    model = micro_model("jamba")
    loss = model.loss(IDS)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    learner = Learner(model.network, objective_for(model.spec), Optimizer(), System())
    figures = learner.accumulate([Batch(list(IDS), [0, 0])])
    assert figures["balance_loss"] > 5e-4
    expected = figures["loss"], tuple(weight.grad for weight in model.parameters())
    torch.testing.assert_close((loss, gradients), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_gpu_gives_the_cpus_loss_for_ids_on_either(objective):
    model = micro_model("sambay", objective=objective)
    expected = model.loss(IDS, mask=PADDED, seed=0)
    model.cuda()
    for ids, mask in ((IDS, PADDED), (IDS.cuda(), PADDED.cuda())):
        assert_close(model.loss(ids, ids, mask=mask, seed=0), expected, "the loss", 1e-3)


@pytest.mark.parametrize(
    ("objective", "ids", "keywords", "message"),
    [
        ("ar", IDS, {"labels": IDS[:, 1:]}, "labels need the shape of ids"),
        ("ar", IDS, {"labels": IDS.float()}, "labels must be integers"),
        ("ar", IDS, {"labels": IDS * 0 - 1}, "cannot score the label -1"),
        ("ar", IDS, {"labels": IDS * 0 + 257}, "cannot score the label 257"),
        ("ar", IDS, {"labels": IDS * 0 - 100}, "no token is scored"),
        ("ar", IDS[:, :1], {}, "first token"),
        ("ar", IDS + 250, {}, "outside the vocabulary"),
        ("diffusion", IDS, {"labels": IDS.roll(1)}, "do not shift"),
        ("diffusion", IDS * 0 + 257, {}, "cannot score the label 257"),
        ("diffusion", IDS, {"seed": -1}, "seed must be"),
    ],
)
def test_bad_input_is_named(objective, ids, keywords, message):
    with pytest.raises(LongreachError, match=message):
        micro_model("transformer", objective=objective).loss(ids, **keywords)
