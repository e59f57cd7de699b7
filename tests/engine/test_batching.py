import random
from collections import defaultdict
from dataclasses import replace

import psutil
import pytest
import torch

from longreach import LongreachError, Sampling
from longreach.engine import Completion
from tests.collector import references
from tests.engine.oracle import (
    assert_everything_came_back,
    cramped,
    drafting,
    poison,
    prompt,
    run,
    running_ahead,
)
from tests.models import micro_model

GREEDY = Sampling(max_tokens=6, temperature=0, ignore_eos=True)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHANGES = [{}, {}, {"repetition_penalty": 1.5}, {"frequency_penalty": -1, "logit_bias": {97: 2}}]
GRAMMARS = [{"json_schema": {"type": "array", "maxItems": 1}}, {"grammar": "start: /[ab]{2,9}/"}]


def traffic(model, generator, count):
    """Requests that branch off two documents, with every kind of setting."""
    for _ in range(count):
        ids = prompt(generator.choice([0, 1, 60, 64, 70, 124]), generator.randrange(2))
        ids += prompt(generator.choice([1, 1, 2, 7, 20]), generator.randrange(4))
        settings = {"max_tokens": generator.randrange(12), "stop_token_ids": range(0, 256, 16)}
        if generator.random() < 0.5:
            settings |= {"temperature": 0.9, "top_p": generator.choice([0.8, 1]), "seed": len(ids)}
        settings |= generator.choice(CHANGES) | {"cache_salt": generator.choice([None, None, "a"])}
        if model.spec.objective == "ar" and generator.random() < 0.4:
            settings |= generator.choice(GRAMMARS) | {"stop_token_ids": ()}
        if model.spec.objective == "diffusion":
            threshold = {"unmasking": "threshold", "threshold": 0.02}
            rules = [{"steps": 1}, {"steps": 3}, {"unmasking": "random", "seed": 1}, threshold]
            settings |= generator.choice(rules)
        yield ids, GREEDY.replace(**settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "ahead", "draft"),
    [
        ("sambay", True, None),
        ("transformer", False, None),
        ("jamba", True, "ngram"),
        ("cheems", True, None),
        ("diffusion-hybrid", True, None),
    ],
)
def test_under_mixed_traffic_every_request_equals_its_solo_run(name, ahead, draft, device):
    model, generator = micro_model(name).to(device), random.Random(name)
    memory = 12 * model.spec.slot_bytes(4) + 11 * 64 * model.spec.token_bytes(4)
    engine = model.engine(draft, memory=memory, max_batch=5, snapshots=4, chunk_tokens=48)
    drafting(running_ahead(engine, ahead), lambda: generator.random() < 0.7)
    assert_equal_to_solo_runs(model, engine, list(traffic(model, generator, 24)), generator, 0.25)
    assert engine.statistics().prefix_hits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "draft"),
    [("transformer", None), pytest.param("jamba", "ngram", marks=pytest.mark.slow)],
)
def test_grammars_and_penalties_survive_preemption(name, draft, device):
    model, generator = micro_model(name).to(device), random.Random(0)
    engine = drafting(running_ahead(cramped(model, draft)), lambda: generator.random() < 0.7)
    numbers = {"type": "array", "items": {"type": "integer"}, "minItems": 99}
    kinds = [
        {"grammar": 'start: ("a" /[0-9]/ "b"){32}', "presence_penalty": 1, "min_tokens": 9},
        {"json_schema": numbers, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
    ]
    arriving = [
        (prompt(250, n), Sampling(max_tokens=100, seed=n, **kinds[n % 2])) for n in range(6)
    ]
    assert_equal_to_solo_runs(model, engine, arriving, generator, 0.005)
    assert engine.statistics().preemptions


def assert_equal_to_solo_runs(model, engine, arriving, generator, cancelling):
    requests, events, cancelled, queued = {}, defaultdict(list), set(), 0
    while arriving or engine.busy:
        while arriving and generator.random() < 0.45:
            request = arriving.pop()
            requests[engine.submit(*request, boundaries=[64, 70])] = request
        if requests and generator.random() < cancelling:
            victim = generator.choice(list(requests)[-5:])
            cancelled |= {victim} if engine.cancel(victim) else set()
        for event in engine.step():
            assert event.request not in cancelled
            events[event.request].append(event)
        queued += engine.statistics().waiting
        poison(engine)
    assert cancelled and queued
    assert_everything_came_back(engine)
    plain = model.engine(max_batch=1, max_context=384, snapshots=0, graphs=False)
    for index, (ids, sampling) in requests.items():
        solo = run(running_ahead(plain, False), ids, sampling)
        tokens = [token for event in events[index] for token in event.token_ids]
        if index in cancelled:
            assert tokens == solo.token_ids[: len(tokens)]
        else:
            got = Completion.of(events[index])
            assert (tokens, got.text, got.finish) == (solo.token_ids, solo.text, solo.finish)


def test_a_long_prefill_does_not_stall_a_running_request_or_a_short_one():
    engine = micro_model("mamba2").engine(chunk_tokens=16)
    running = engine.submit([1], GREEDY.replace(max_tokens=50))
    engine.step()
    engine.submit(prompt(200), GREEDY)
    short = engine.submit(prompt(5, 1), GREEDY)
    for step in range(1, 5):
        assert {event.request for event in engine.step()} == {running, short}
        assert engine.statistics().prefilled_tokens <= 16 * step


def test_a_long_prompt_is_not_starved_by_a_stream_of_short_ones():
    engine = micro_model("mamba2").engine(chunk_tokens=32, snapshots=0)
    long, finished = engine.submit(prompt(160), GREEDY.replace(max_tokens=1)), []
    for seed in range(10):
        engine.submit(prompt(40, seed), GREEDY.replace(max_tokens=1))
        finished += [event.request for event in engine.step()]
    assert long in finished and finished[0] != long


def test_tokens_can_be_taken_seldom_and_without_text():
    model, sampling = micro_model("mamba2"), GREEDY.replace(max_tokens=9, logprobs=0)
    [expected], engine, events = model.complete([[1]], sampling), model.engine(), []
    engine.submit([1], sampling, text=False)
    for step in range(9):
        engine.advance()
        events += engine.take(everything=step == 4)
    assert [(len(event.token_ids), event.text) for event in events] == [(1, ""), (4, ""), (4, "")]
    assert Completion.of(events) == replace(expected, text="")


@pytest.mark.parametrize("name", ["mamba2", "sambay"])
def test_the_cache_stays_within_its_budget_and_load_queues(name):
    model = micro_model(name)
    memory = 4 * model.spec.slot_bytes(4) + 6 * 64 * model.spec.token_bytes(4)
    engine = model.engine(memory=memory)
    assert sum(tensor.nbytes for *_, tensor in engine.cache.named_tensors()) <= memory
    for seed in range(6):
        engine.submit(prompt(70, seed), GREEDY.replace(max_tokens=2))
    engine.step()
    assert engine.statistics().waiting >= 3
    assert sum(event.finish == "length" for event in engine.drain()) == 6
    assert_everything_came_back(engine)


def test_the_default_budget_leaves_room_within_a_containers_limit(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    limit.write_text(f"{psutil.Process().memory_info().rss + (1 << 30)}\n")
    monkeypatch.setattr("longreach.checkpoint.memory._LIMITS", [limit])
    cache = micro_model("transformer").engine().cache
    assert 2**28 < sum(tensor.nbytes for *_, tensor in cache.named_tensors()) < 1.05 * 2**29


def test_a_long_prompt_adds_nothing_to_the_collectors_pause():
    engine = micro_model("mamba2").engine(max_batch=1)
    before = references()
    engine.submit([1] * 100_000, GREEDY)
    assert references() - before < 10_000


def test_a_context_beyond_the_budget_is_refused():
    model = micro_model("transformer")
    with pytest.raises(LongreachError, match=r"100,000 tokens needs .* MiB"):
        model.engine(max_context=100_000, memory=1 << 20)
    with pytest.raises(LongreachError, match=r"max_bacth.*max_batch"):
        model.engine(max_bacth=3)


def test_a_request_whose_logits_overflow_fails_alone():
    model = micro_model("samba", tie_embeddings=False)
    [expected] = model.complete([[1, 2]], GREEDY)
    spoiled = next(token for token in range(3, 256) if token not in expected.token_ids)
    with torch.no_grad():
        model.network.embedding.weight[spoiled] = torch.nan
    engine = running_ahead(model.engine(max_batch=2))
    bad, good, later = (engine.submit(ids, GREEDY) for ids in ([spoiled, 2], [1, 2], [1, 2]))
    events = defaultdict(list)
    while engine.busy:
        for event in engine.step():
            events[event.request].append(event)
    assert [(e.finish, "not finite" in e.error) for e in events[bad]] == [("error", True)]
    for request in (good, later):
        assert Completion.of(events[request]).token_ids == expected.token_ids
    assert_everything_came_back(engine)
    with pytest.raises(LongreachError, match="not finite"):
        model.complete([[spoiled]], GREEDY)


def test_an_exception_in_a_prefill_leaves_the_others_running():
    model = micro_model("mamba2")
    [expected] = model.complete([[1]], GREEDY)

    def exhausted(_, arguments):
        if len(arguments[0]) > 10:
            raise torch.OutOfMemoryError("no room")

    model.network.register_forward_pre_hook(exhausted)
    engine = model.engine()
    engine.submit([1], GREEDY)
    engine.submit(prompt(30), GREEDY)
    failure, first = engine.step()
    assert (failure.request, failure.error) == (1, "OutOfMemoryError: no room")
    assert Completion.of([first, *engine.drain()]) == expected
    assert_everything_came_back(engine)


def test_a_fault_that_leaves_the_device_unusable_ends_the_engine(monkeypatch):
    def broken(*_):
        raise RuntimeError("an illegal memory access")

    model = micro_model("mamba2")
    model.network.register_forward_pre_hook(broken)
    monkeypatch.setattr(torch.cpu, "synchronize", broken)
    engine = model.engine()
    engine.submit([1], GREEDY)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        engine.step()


def test_warming_up_leaves_no_trace():
    model = micro_model("diffusion-hybrid")
    engine = model.engine(max_context=64)
    before = engine.statistics()
    engine.warm_up()
    assert engine.statistics() == before
    assert [run(engine, prompt(9), GREEDY)] == model.complete([prompt(9)], GREEDY)


def test_an_interrupted_pass_leaves_no_spoiled_snapshot():
    model, ids = micro_model("mamba2"), prompt(20)
    engine = model.engine()
    request = engine.submit(ids[:5], GREEDY)
    [first] = engine.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        model.network.blocks[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.step()
    engine.cancel(request)
    ids = ids[:5] + first.token_ids + ids[5:]
    scored = GREEDY.replace(logprobs=0)
    [fresh], got = model.complete([ids], scored), run(engine, ids, scored)
    assert got.logprobs[0].value == pytest.approx(fresh.logprobs[0].value, abs=1e-5)
    assert got.cached_tokens == 4
