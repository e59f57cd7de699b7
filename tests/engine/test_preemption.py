"""Pages are taken as a sequence grows, and a request that is set aside goes on unchanged."""

import pytest

from longreach import Sampling
from longreach.api.generation import collect
from tests.engine.oracle import (
    assert_everything_came_back,
    cramped,
    drafting,
    poison,
    prompt,
    running_ahead,
)
from tests.models import micro_model

SEEDED = Sampling(max_tokens=78, seed=3, ignore_eos=True, logprobs=0)
PROMPTS = [prompt(length, length) for length in (253, 250)]


def assert_same(got, expected):
    for one, solo in zip(got, expected, strict=True):
        assert (one.token_ids, one.text, one.finish) == (solo.token_ids, solo.text, solo.finish)
        values = [[entry.value for entry in c.prompt_logprobs + c.logprobs] for c in (one, solo)]
        assert values[0] == pytest.approx(values[1], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "draft", "settings"),
    [
        ("transformer", None, {"prompt_logprobs": 0}),
        ("sambay", None, {"logit_bias": {7: 3}}),
        ("transformer", "ngram", {"temperature": 0}),
        ("transformer", "itself", {}),
        ("diffusion-hybrid", None, {"steps": 3, "unmasking": "random"}),
        ("diffusion-attention", None, {"unmasking": "threshold", "threshold": 0.02}),
    ],
)
def test_a_request_that_is_set_aside_goes_on_with_the_same_tokens(name, draft, settings):
    model, sampling = micro_model(name), SEEDED.replace(**settings)
    engine = running_ahead(drafting(cramped(model, model if draft == "itself" else draft)))
    for ids in PROMPTS:
        engine.submit(ids, sampling)
    events = []
    while engine.busy:
        events += engine.step()
        poison(engine)
    assert_same(collect(events, 2), model.complete(PROMPTS, sampling))
    totals = engine.statistics()
    assert totals.preemptions and (totals.generated_tokens, totals.cached_tokens) == (2 * 78, 0)
    assert_everything_came_back(engine)


def test_a_large_max_tokens_holds_no_pages_and_delays_nobody():
    engine = cramped(micro_model("transformer"))
    engine.submit([1], SEEDED.replace(max_tokens=383))
    short = engine.submit([2], SEEDED.replace(max_tokens=383, stop_token_ids=range(257)))
    assert [event.request for event in engine.step() if event.finish] == [short]
    assert engine.statistics().pages_used == 1


def test_a_short_request_passes_one_that_is_set_aside():
    engine = cramped(micro_model("transformer"))
    for ids in PROMPTS:
        engine.submit(ids, SEEDED)
    while not engine.statistics().preemptions:
        engine.step()
    short = engine.submit([2], SEEDED.replace(max_tokens=1))
    assert [event.request for event in engine.step() if event.finish] == [short]


def test_a_prompt_that_is_set_aside_while_it_is_scored_is_scored_once():
    model = micro_model("transformer")
    engine = cramped(model, chunk_tokens=4)
    prompts, samplings = (
        [PROMPTS[0], prompt(321)],
        [SEEDED, Sampling(max_tokens=0, prompt_logprobs=0)],
    )
    for ids, sampling in zip(prompts, samplings, strict=True):
        engine.submit(ids, sampling)
    assert_same(collect(engine.drain(), 2), model.complete(prompts, samplings))
    assert engine.statistics().preemptions == 1


def test_the_latest_request_is_set_aside_and_can_be_cancelled_there():
    engine = cramped(micro_model("transformer"))
    first, latest = (engine.submit(ids, SEEDED) for ids in PROMPTS)
    while engine.busy and not engine.statistics().preemptions:
        engine.step()
    assert [event.request for event in engine.step()] == [first]
    assert engine.cancel(latest)
    assert list(engine.drain())[-1].finish == "length"
    assert_everything_came_back(engine)


def test_a_request_that_continues_a_state_keeps_its_place_and_its_tokens():
    model = micro_model("transformer")
    state, engine = model.new_state(), cramped(model)
    model([PROMPTS[1][:200]], state, last=0)
    engine.submit(PROMPTS[0], SEEDED)
    engine.submit(PROMPTS[1][200:], SEEDED, state=state)
    assert_same(collect(engine.drain(), 2), model.complete(PROMPTS, SEEDED))
    assert engine.statistics().preemptions == 1
    assert_everything_came_back(engine)
