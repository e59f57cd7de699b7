from itertools import permutations

import numpy as np
import pytest
import torch

from longreach.errors import LongreachError
from longreach.objectives import likelihoods
from tests.models import micro_model


def ids(length):
    return torch.randint(256, (length,)).tolist()


@torch.no_grad()
def predict(model, tokens, place):
    """Log-probabilities at `place`, with no cache; a ragged last block is filled with masks."""
    mask, size = model.spec.mask_token_id, model.spec.block_size
    padded = torch.tensor([tokens + [mask] * (-len(tokens) % size)])
    return model(padded)[0, place, :mask].log_softmax(0)


def test_autoregression_is_exact():
    model = micro_model("sambay").double()
    pairs = [(ids(1), ids(3)), (ids(70), ids(1)), (ids(9), ids(8)), (ids(4), [])]
    scores = likelihoods(model.network, pairs, batch_size=2, step_tokens=12)
    for (context, continuation), result in zip(pairs, scores, strict=True):
        expected = [
            predict(model, context + continuation[:i], -1)[token].item()
            for i, token in enumerate(continuation)
        ]
        assert result.log_probs.tolist() == pytest.approx(expected, abs=1e-9)


def test_diffusion_approaches_the_mean_over_orders():
    model = micro_model("diffusion-hybrid").double()
    context, continuation = ids(6), ids(5)
    tokens, expected = context + continuation, 0
    for places in ([6, 7], [8, 9, 10]):
        orders = list(permutations(places))
        for order in orders:
            seen = tokens[: places[0]] + [model.spec.mask_token_id] * len(places)
            for place in order:
                expected += predict(model, seen, place)[tokens[place]].item() / len(orders)
                seen[place] = tokens[place]
    [result] = likelihoods(model.network, [(context, continuation)], samples=30_000)
    assert result.log_prob == pytest.approx(expected, abs=0.05)


def test_a_one_token_answer_is_exact_under_diffusion():
    model = micro_model("sambay", objective="diffusion").double()
    contexts = [ids(length) for length in (0, 3, 4, 70)]
    scores = likelihoods(model.network, [(context, [7]) for context in contexts])
    for context, result in zip(contexts, scores, strict=True):
        expected = predict(model, [*context, model.spec.mask_token_id], len(context))[7]
        assert result.log_prob == pytest.approx(expected.item(), abs=1e-9)


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_scores_do_not_depend_on_batching(objective):
    network = micro_model("diffusion-hybrid", objective=objective).double().network
    shared = ids(21)
    pairs = [(ids(2), ids(9)), (shared, ids(2)), (shared, ids(6)), (ids(8), ids(4))]
    together = likelihoods(network, pairs, samples=4)
    for pair, expected in zip(pairs, together, strict=True):
        [alone] = likelihoods(network, [pair], samples=4, step_tokens=16)
        assert alone.log_prob == pytest.approx(expected.log_prob, abs=1e-9)


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_greedy_means_likeliest_from_left_to_right(objective):
    model = micro_model("diffusion-mamba", objective=objective).double()
    tokens = ids(6)
    for _ in range(5):
        asked = tokens + [model.spec.mask_token_id] * (objective == "diffusion")
        tokens.append(predict(model, asked, len(asked) - 1).argmax().item())
    context, best = tokens[:6], tokens[6:]
    other = [*best[:-1], (best[-1] + 1) % 256]
    scores = likelihoods(model.network, [(context, best), (context, other)])
    assert [result.greedy for result in scores] == [True, False]
    assert scores[1].likeliest.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("objective", "pair", "cause"),
    [("ar", ([], [1]), "context"), ("diffusion", ([1], [257]), "257"), ("ar", ([-1], [1]), "-1")],
)
def test_bad_pairs_are_named(objective, pair, cause):
    with pytest.raises(LongreachError, match=cause):
        likelihoods(micro_model("transformer", objective=objective).network, [pair])


def test_a_seed_is_a_whole_number_of_any_type():
    model, pairs = micro_model("sambay", objective="diffusion"), [(ids(3), ids(9))]

    def score(seed):
        return model.likelihoods(pairs, samples=1, seed=seed)[0].log_prob

    assert score(np.int64(1)) == score(1) != score(2)
    for seed in (1.5, None, "1"):
        with pytest.raises(LongreachError, match="seed must be a whole number"):
            score(seed)
