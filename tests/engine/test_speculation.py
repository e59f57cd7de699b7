from copy import deepcopy

import pytest
import torch

from longreach import LongreachError, Sampling
from longreach.engine import speculation
from longreach.engine.speculation import SpeculativeDecoder
from tests.engine.oracle import (
    assert_everything_came_back,
    drafting,
    greedy,
    prompt,
    run,
    run_together,
    running_ahead,
)
from tests.models import micro_model

GREEDY = Sampling(max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)


@pytest.mark.parametrize("name", ["sambay", "mamba2", "cheems"])
def test_accepting_any_number_of_drafts_and_then_none_gives_the_plain_tokens(name, monkeypatch):
    model, ids = micro_model(name), prompt(5)
    tokens, scores = greedy(model, ids, 24)
    script = iter([0, 1, None, 2, 3, 4, None, 4])

    def scripted(self, requests, count):
        right, done = next(script, None), len(requests[0].tokens) - len(ids)
        drafts = [] if right is None else tokens[done : done + count]
        return [[(token + (at == right)) % 256 for at, token in enumerate(drafts)]]

    monkeypatch.setattr(SpeculativeDecoder, "propose", scripted)
    engine = drafting(model.engine("ngram", max_context=64))
    got = run(engine, ids, GREEDY)
    assert got.token_ids == tokens
    assert [entry.value for entry in got.logprobs] == pytest.approx(scores, abs=1e-4)
    totals = engine.statistics()
    assert (totals.drafted_tokens, totals.accepted_tokens, totals.passes) == (24, 14, 10)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.8, "top_k": 50, "seed": 3}])
def test_a_draft_model_saves_passes_and_changes_no_token(settings):
    model, sampling = micro_model("samba-yoco"), GREEDY.replace(**settings)
    draft = deepcopy(model)
    with torch.no_grad():
        for weight in draft.parameters():
            weight.mul_(1 + 0.1 * torch.randn_like(weight))
    prompts = [prompt(1), prompt(40, 1)]
    engine = drafting(model.engine(draft, max_context=64, chunk_tokens=16, draft_tokens=3))
    drafted = run_together(engine, [(ids, sampling) for ids in prompts])
    plain = model.complete(prompts, sampling)
    assert [got.token_ids for got in drafted] == [got.token_ids for got in plain]
    totals = engine.statistics()
    assert 10 < totals.accepted_tokens < totals.drafted_tokens
    assert_everything_came_back(engine)


def clocked(engine, cost, monkeypatch):
    """A clock by which the engine's plain passes take 1, and those with drafts `cost`."""
    clock, launch = [0], running_ahead(engine)._runner.launch

    def timed(batch, **keywords):
        clock[0] += cost if batch["count"].max() > 1 else 1
        return launch(batch, **keywords)

    engine._runner.launch = timed
    monkeypatch.setattr(speculation, "perf_counter", lambda: clock[0])
    return clock


def charge_prefills(runner, clock, cost):
    prefill = runner.prefill

    def timed(*arguments):
        clock[0] += cost
        return prefill(*arguments)

    runner.prefill = timed


def plain_passes_taken(model, draft, cost, sampling, monkeypatch, prefill_cost=0):
    """By that clock, with a draft model's prefill at `prefill_cost`."""
    engine = model.engine(draft, max_batch=1, max_context=512)
    clock = clocked(engine, cost, monkeypatch)
    if prefill_cost:
        charge_prefills(engine._decoder._runner, clock, prefill_cost)
    assert run(engine, [1], sampling).token_ids == model.complete([[1]], sampling)[0].token_ids
    return clock[0]


def test_ngram_drafts_speed_up_a_loop(monkeypatch):
    model, sampling = micro_model("mamba2", vocab_size=3), GREEDY.replace(max_tokens=100)
    assert plain_passes_taken(model, "ngram", 1.7, sampling, monkeypatch) < 100 / 1.5


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_drafts_that_do_not_pay_cost_little(kind, monkeypatch):
    """Noise over three tokens is full of matches that lead nowhere."""
    size = 3 if kind == "ngram" else 257
    model, other = (micro_model("mamba2", seed, vocab_size=size) for seed in (0, 1))
    noise = Sampling(max_tokens=400, temperature=100 * (kind == "ngram"), seed=0, ignore_eos=True)
    taken = plain_passes_taken(model, "ngram" if kind == "ngram" else other, 2, noise, monkeypatch)
    assert 400 < taken <= 1.04 * 400


def test_a_draft_model_that_must_catch_up_is_tried_less_often(monkeypatch):
    model, other = (micro_model("mamba2", seed, vocab_size=257) for seed in (0, 1))
    sampling = GREEDY.replace(max_tokens=400, ignore_eos=True)
    assert 410 < plain_passes_taken(model, other, 2, sampling, monkeypatch, 10) <= 1.05 * 400


def test_catching_up_does_not_stop_a_good_draft_model(monkeypatch):
    model, sampling = micro_model("mamba2"), GREEDY.replace(max_tokens=200, ignore_eos=True)
    assert plain_passes_taken(model, model, 2, sampling, monkeypatch, 20) < 120


def test_right_drafts_that_cost_more_than_they_save_stop_once_they_are_timed(monkeypatch):
    model, sampling = micro_model("mamba2"), GREEDY.replace(max_tokens=60)
    assert 60 < plain_passes_taken(model, model, 8, sampling, monkeypatch) <= 60 + 3 * 3 + 8


@pytest.mark.parametrize("earlier", ["warm-up", "pauses", "long prompt"])
def test_time_between_passes_does_not_make_drafts_look_cheap(earlier, monkeypatch):
    model, sampling = micro_model("mamba2"), GREEDY.replace(max_tokens=60)
    batch = 2 if earlier == "long prompt" else 1
    engine = model.engine(model, max_batch=batch, max_context=512, chunk_tokens=32)
    clock = clocked(engine, 8, monkeypatch)
    charge_prefills(engine._runner, clock, 20)
    if earlier == "warm-up":
        running_ahead(engine, False).warm_up()
    elif earlier == "pauses":
        for _ in range(8):
            run(engine, [1], GREEDY.replace(max_tokens=1))
            clock[0] += 1000
    else:
        run_together(engine, [(ids, GREEDY.replace(max_tokens=8)) for ids in ([1], prompt(400))])
    began = clock[0]
    run(engine, [1], sampling)
    assert clock[0] - began <= 60 + 3 * 3 + 8


def test_plain_passes_are_timed_again_while_drafts_seem_to_pay(monkeypatch):
    clock = [0]
    monkeypatch.setattr(speculation, "perf_counter", lambda: clock[0])
    ledger, costs = speculation.Ledger(), []
    for at in range(1100):
        ledger.lap()
        drafts = not ledger.must_time_plain(1)
        ledger.begin(drafts, 1)
        clock[0] += 8 if drafts or at < 10 else 1  # The machine was busy at first.
        costs.append(ledger.cost(1))
    assert (costs[1000], costs[-1]) == (1, 8)


def test_unsuitable_drafts_are_refused():
    model, diffusion = micro_model("mamba2"), micro_model("diffusion-mamba")
    for target, draft, message in [
        (diffusion, "ngram", "for autoregressive"),
        (model, diffusion, "must be autoregressive"),
        (model, micro_model("mamba2", vocab_size=256), "same tokenizer"),
        (model, "bigram", "'ngram' or a model"),
    ]:
        with pytest.raises(LongreachError, match=message):
            target.generate("a", draft=draft)
