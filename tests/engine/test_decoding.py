import pytest
import torch

from longreach import LongreachError, Model, Sampling
from longreach.engine import Engine
from longreach.spec.presets.registry import PRESETS
from tests.engine.oracle import greedy, prompt, run, run_together, running_ahead
from tests.models import micro_model, micro_spec

GREEDY = Sampling(max_tokens=9, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("name", [name for name in sorted(PRESETS) if "diffusion" not in name])
def test_every_preset_decodes_as_it_would_without_a_cache(name):
    model, ids = micro_model(name), prompt(10)
    [completion] = model.complete([ids], GREEDY.replace(max_tokens=4), chunk_tokens=4)
    assert completion.token_ids == greedy(model, ids, 4)[0]


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_unequal_prompts_are_denoised_together(steps):
    model, prompts = micro_model("diffusion-hybrid"), [prompt(n) for n in (0, 3, 8, 11)]
    sampling = GREEDY.replace(steps=steps, logprobs=0)
    expected = [greedy(model, ids, 9, steps) for ids in prompts]
    for ahead in (False, True):
        engine = running_ahead(model.engine(max_context=64), ahead)
        together = run_together(engine, [(ids, sampling) for ids in prompts])
        for got, (tokens, scores) in zip(together, expected, strict=True):
            assert got.token_ids == tokens
            assert [entry.value for entry in got.logprobs] == pytest.approx(scores, abs=1e-4)


def test_the_threshold_rule_reveals_every_sure_token():
    model, ids, passes = micro_model("diffusion-mamba"), prompt(4), []
    for threshold in (1e-6, 0.022, 1.0):
        engine = running_ahead(model.engine(max_context=64))
        sampling = GREEDY.replace(max_tokens=16, unmasking="threshold", threshold=threshold)
        assert run(engine, ids, sampling).token_ids == greedy(model, ids, 16, None, threshold)[0]
        passes.append(engine.statistics().passes)
    assert passes[0] == 4 < passes[1] < passes[2] == 16


@pytest.mark.parametrize("ahead", [False, True])
def test_no_pass_is_spent_on_a_commit_or_beyond_the_last_token(ahead):
    engine = running_ahead(micro_model("diffusion-mamba").engine(), ahead)
    run(engine, prompt(8), GREEDY.replace(max_tokens=12, steps=2))
    assert engine.statistics().passes == 3 * 2


def test_a_watched_block_fills_in_and_the_random_rule_varies_the_order():
    model, firsts = micro_model("diffusion-mamba"), set()
    for seed in range(6):
        sampling = GREEDY.replace(max_tokens=3, steps=3, unmasking="random", seed=seed)
        *partial, last = model.events([prompt(5)], sampling, watch=True)
        assert [event.block.count(None) for event in partial] == [2, 1]
        for event in partial:
            assert all(a in (None, b) for a, b in zip(event.block, last.token_ids, strict=True))
        firsts.add(tuple(token is None for token in partial[0].block))
    assert len(firsts) > 1


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_no_token_is_the_mask_or_lacks_text(objective):
    model = Model(micro_spec("transformer", vocab_size=300, objective=objective))
    hot = Sampling(max_tokens=40, temperature=100, ignore_eos=True, seed=0, logprobs=300)
    [completion] = model.complete([[1]], hot)
    assert max(completion.token_ids) <= 256
    assert {token for token, _ in completion.logprobs[0].top} == set(range(257))
    assert max(run(Engine(model.network, max_context=64), [1], hot).token_ids) > 256


def test_log_probabilities_are_the_models_own():
    model, ids = micro_model("sambay"), prompt(21)
    sampling = Sampling(max_tokens=5, temperature=2, top_k=9, seed=1, logprobs=3, prompt_logprobs=2)
    _, got = model.complete([prompt(5, 1), ids], [GREEDY, sampling], chunk_tokens=8)
    text = ids + got.token_ids
    expected = model(torch.tensor([text]))[0].detach().log_softmax(1)
    entries = got.prompt_logprobs + got.logprobs
    assert [entry.token_id for entry in entries] == text[1:]
    assert [len(entry.top) for entry in entries] == [2] * 20 + [3] * 5
    for entry, row in zip(entries, expected, strict=False):
        assert entry.value == pytest.approx(float(row[entry.token_id]), abs=1e-4)
        assert [token for token, _ in entry.top] == row.topk(len(entry.top)).indices.tolist()


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_a_bias_shifts_its_own_requests_logits_and_no_score(draft):
    model, ids, bias = micro_model("mamba2"), prompt(6), torch.zeros(257)
    plain = greedy(model, ids, 9)[0]
    bias[plain[0]], bias[7] = -100, 2.5
    biased = GREEDY.replace(logit_bias={plain[0]: -100, "7": 2.5}, logprobs=0)
    other, got = model.complete([ids, ids], [GREEDY, biased], draft=draft)
    scores = model(torch.tensor([ids + got.token_ids]))[0, 5:-1].detach().log_softmax(1)
    assert got.token_ids == (scores + bias).argmax(1).tolist() != scores.argmax(1).tolist()
    expected = scores[range(9), got.token_ids].tolist()
    assert [entry.value for entry in got.logprobs] == pytest.approx(expected, abs=1e-4)
    assert other.token_ids == plain


def test_a_bias_reaches_every_place_of_a_block():
    biased = GREEDY.replace(logit_bias={7: 100})
    assert micro_model("diffusion-mamba").complete([[1]], biased)[0].token_ids == [7] * 9


@pytest.mark.parametrize(
    ("name", "settings", "released"),
    [
        ("mamba2", {}, [253, 159, 249, 181, 172, 39, 215, 72]),
        ("diffusion-mamba", {"unmasking": "random"}, [159, 249, 181, 198, 116, 122, 72, 211]),
    ],
)
def test_a_seed_draws_what_it_drew_in_the_first_release(name, settings, released):
    """With level logits, the tokens depend on the noise alone."""
    model = micro_model(name, tie_embeddings=False)
    torch.nn.init.zeros_(model.network.head.weight)
    sampling = Sampling(max_tokens=8, seed=-5, ignore_eos=True, **settings)
    assert model.complete([[1, 2, 3]], sampling)[0].token_ids == released


def test_a_prompt_can_be_scored_again_and_without_generating():
    engine = micro_model("mamba2").engine()
    sampling = Sampling(max_tokens=0, prompt_logprobs=0)
    first, second = (run(engine, prompt(9), sampling) for _ in range(2))
    assert (first.token_ids, first.finish, len(first.prompt_logprobs)) == ([], "length", 8)
    assert first == second
    assert run(engine, [5], sampling).prompt_logprobs == []


@pytest.mark.parametrize(
    ("name", "ids", "settings", "message"),
    [
        ("mamba2", [], {}, "empty"),
        ("mamba2", [1, 257], {}, "257 is outside"),
        ("mamba2", [-1], {}, "-1 is outside"),
        ("mamba2", [1.5], {}, "token ids"),
        ("mamba2", [[1], [2, 3]], {}, "token ids"),
        ("mamba2", "text", {}, "token ids"),
        ("mamba2", [1] * 60, {"max_tokens": 5}, "limit of 64"),
        ("mamba2", [1], {"logit_bias": {257: 1}}, "id 257, but only ids below 257"),
        ("mamba2", [1], {"logit_bias": {1: 101}}, "logit_bias.*100"),
        ("diffusion-mamba", [1], {"logit_bias": {257: 1}}, "id 257, but only ids below 257"),
        ("mamba2", [1], {"steps": 2}, "for diffusion"),
        ("diffusion-mamba", [1, 257], {}, "mask token"),
        ("diffusion-mamba", [1], {"steps": 5}, "block has 4"),
        ("diffusion-mamba", [1], {"prompt_logprobs": 0}, "no exact"),
        ("diffusion-mamba", [1], {"threshold": 0.5}, "needs the unmasking rule"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_queued(name, ids, settings, message):
    engine = micro_model(name).engine(max_context=64)
    with pytest.raises(LongreachError, match=message):
        engine.submit(ids, GREEDY.replace(**settings))
    assert not engine.busy
