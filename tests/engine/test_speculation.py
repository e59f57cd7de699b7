from copy import deepcopy

import pytest
import torch

from longreach import LongreachError, Sampling
from longreach.engine.speculation import SpeculativeDecoder
from tests.engine.oracle import assert_everything_came_back, greedy, prompt, run, run_together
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
    engine = model.engine("ngram", max_context=64)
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
    engine = model.engine(draft, max_context=64, chunk_tokens=16, draft_tokens=3)
    drafted = run_together(engine, [(ids, sampling) for ids in prompts])
    plain = model.complete(prompts, sampling)
    assert [got.token_ids for got in drafted] == [got.token_ids for got in plain]
    totals = engine.statistics()
    assert 10 < totals.accepted_tokens < totals.drafted_tokens
    assert_everything_came_back(engine)


def test_ngram_drafts_are_accepted_in_a_loop():
    model = micro_model("mamba2", vocab_size=3)
    engine, sampling = model.engine("ngram"), GREEDY.replace(max_tokens=80)
    assert run(engine, [1], sampling).token_ids == model.complete([[1]], sampling)[0].token_ids
    assert engine.statistics().passes < 60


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
