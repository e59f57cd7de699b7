import re
from collections import Counter
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field
from transformers import RepetitionPenaltyLogitsProcessor

from longreach import LongreachError, Sampling
from tests.engine.oracle import drafting, prompt, run, run_together, running_ahead
from tests.models import micro_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Pet(BaseModel, extra="forbid"):
    name: str = Field(max_length=4)
    tags: list[Literal["é", 7, None]] = Field(max_length=2)


@torch.no_grad()
def penalised(model, ids, sampling):
    """Greedy decoding by transformers' rule for repetition, and OpenAI's formula for the rest."""
    output = []
    while len(output) < sampling.max_tokens:
        whole = torch.tensor([ids + output], device=model.device)
        repetition = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
        logits = repetition(whole, model(whole)[:, -1])[0]
        for token, count in Counter(output).items():
            logits[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("draft", [None, "itself"])
def test_penalties_follow_their_definitions(draft, device):
    model, ids = micro_model("transformer", vocab_size=12).to(device), [1, 2, 3, 4, 1]
    plain = Sampling(max_tokens=20, temperature=0)
    settings = [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.2},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {1: 2, 9: 1}},
    ]
    samplings = [plain, *(plain.replace(**own) for own in settings)]
    engine = running_ahead(drafting(model.engine(draft and model, max_context=64, snapshots=0)))
    got = [one.token_ids for one in run_together(engine, [(ids, one) for one in samplings])]
    assert got == [penalised(model, ids, one) for one in samplings]
    assert got[0] not in got[1:] and (engine.statistics().accepted_tokens or not draft)


@pytest.mark.parametrize(
    ("name", "draft"), [("mamba2", None), ("mamba2", "ngram"), ("diffusion-mamba", None)]
)
def test_min_tokens_holds_back_every_stop_token_and_no_longer(name, draft):
    engine = running_ahead(drafting(micro_model(name).engine(draft)))
    eager = Sampling(logit_bias={256: 100, 5: 90, 7: 50}, stop_token_ids=[5], temperature=0)
    for least in (0, 1, 6, 9):
        got = run(engine, [7] * 6, eager.replace(min_tokens=least))
        assert (got.token_ids, got.finish) == ([7] * least, "stop")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("draft", [None, "ngram", "itself"])
def test_replies_fit_their_grammars_beside_free_ones_and_equal_their_solo_runs(draft, device):
    model = micro_model("mamba2").to(device)
    kinds = [
        {"json_schema": Pet.model_json_schema()},
        {"grammar": 'start: "ab"~6 /[0-9]{1,3}/', "ignore_eos": True},
        {"grammar": 'start: run "!"\nrun[stop="b"]: /a{0,9}/'},  # It cannot be rolled back.
        {"max_tokens": 9},
    ]
    prompts, samplings = [prompt(3, n) for n in range(8)], []
    samplings += [Sampling(seed=n, **kinds[n % 4]) for n in range(8)]
    engine = running_ahead(
        drafting(model.engine(model if draft == "itself" else draft, snapshots=0))
    )
    got = run_together(engine, zip(prompts, samplings, strict=True))
    assert got == model.complete(prompts, samplings, max_batch=1, snapshots=0)
    for fitted, counted, stopped, _ in (got[:4], got[4:]):
        Pet.model_validate_json(fitted.text, strict=True)
        assert re.fullmatch("(ab){6}[0-9]{1,3}", counted.text)
        assert re.fullmatch("a*b!", stopped.text)
        assert fitted.finish == counted.finish == stopped.finish == "stop"
    assert engine.statistics().accepted_tokens or not draft


def test_a_crowd_under_one_grammar_takes_several_lanes_and_keeps_its_own_masks():
    model = micro_model("mamba2")
    samplings = [Sampling(grammar="start: /a{1,4}b{1,4}c/", seed=n) for n in range(24)]
    engine = running_ahead(model.engine(snapshots=0))
    run_together(engine, [([1], one) for one in samplings[:5]])
    got = run_together(engine, [([1], one) for one in samplings])
    assert len(set(engine._decoder.table["lane"][1:25])) > 1
    assert all(re.fullmatch("a{1,4}b{1,4}c", one.text) and one.finish == "stop" for one in got)
    assert got[::7] == model.complete([[1]] * 4, samplings[::7], max_batch=1, snapshots=0)


def test_a_grammar_ends_a_reply_with_no_end_token_and_at_the_limit():
    model = micro_model("mamba2", vocab_size=256)
    samplings = [Sampling(grammar='start: "yes"', max_tokens=most) for most in (9, 3, 2)]
    got = [(one.text, one.finish) for one in model.complete(["a"] * 3, samplings)]
    assert got == [("yes", "stop"), ("yes", "stop"), ("ye", "length")]


def test_generate_warns_of_a_reply_that_is_cut_short_of_its_grammar(caplog):
    for most, warned in ((3, False), (2, True)):
        micro_model("mamba2").generate("a", grammar='start: "yes"', max_tokens=most)
        assert ("cut off by max_tokens, 2" in caplog.text) == warned


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mamba2", {"json_schema": {"type": "text"}}, "^json_schema: .*Invalid type: text$"),
        ("mamba2", {"json_schema": {"$ref": "#"}}, "^json_schema: no text fits it$"),
        ("mamba2", {"json_schema": "{"}, "json_schema: it is not JSON"),
        ("mamba2", {"json_schema": "[]"}, "a schema is a JSON object"),
        ("mamba2", {"grammar": "start: nothing"}, "^grammar: .*nothing"),
        ("mamba2", {"grammar": 'start: "a"', "json_schema": {}}, "not both"),
        ("mamba2", {"min_tokens": 9, "max_tokens": 8}, "min_tokens is 9"),
        ("diffusion-mamba", {"json_schema": {}}, "json_schema is for autoregressive"),
        ("diffusion-mamba", {"grammar": 'start: "a"'}, "grammar is for autoregressive"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(name, settings, message):
    with pytest.raises(LongreachError, match=message):
        micro_model(name).generate("a", **settings)
