"""Large batches write their Mamba-2 states only now and then, and nothing else can tell."""

from itertools import cycle

import numpy as np
import pytest
import torch

from longreach import Sampling
from longreach.engine import budget, runner
from longreach.layers import mamba2
from longreach.ops.backend import forced
from longreach.spec import ModelSpec
from longreach.state import CachedSequence, backlog
from longreach.testing import random_model
from tests.engine.oracle import (
    assert_everything_came_back,
    drafting,
    greedy,
    prompt,
    run,
    run_together,
    running_ahead,
)
from tests.engine.test_graphs import EagerGraphs

pytest.importorskip("triton")

SMALL = {"kind": "mamba2", "heads": 1, "head_dim": 6, "state": 5, "conv_bias": False}
GROUPED = {"kind": "mamba2", "heads": 2, "head_dim": 3, "state": 4, "groups": 2, "dt_max": 0.1}
ATTENTION = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 8}
HYBRID = [SMALL, {"kind": "parallel", "mixers": [ATTENTION, GROUPED]}, SMALL]


def model_of(mixers, width=16):
    blocks = [{"mixer": mixer} for mixer in mixers]
    return random_model(ModelSpec.parse({"width": width, "vocab_size": 256, "blocks": blocks}), 0)


def defer_from(batch, spec, monkeypatch):
    least = backlog._LEAST_BYTES * (batch - 0.5) / backlog.least_batch(spec)
    monkeypatch.setattr(backlog, "_LEAST_BYTES", least)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """On a CPU, only the passes that defer run in Triton's interpreter."""
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the kernels were not defined for the interpreter")
        in_place = mamba2.mamba2_in_place

        def choosing(*arguments):
            with forced("triton" if arguments[-1].history.deferred else None):
                return in_place(*arguments)

        monkeypatch.setattr(mamba2, "mamba2_in_place", choosing)
        monkeypatch.setattr(budget, "pick", lambda _: "triton")
        monkeypatch.setattr(runner, "Graphs", EagerGraphs)
    return request.param


def deferring(mixers, device, monkeypatch, batch=2):
    """A model on the CPU, and its copy on the device, which defers from this batch on."""
    model = model_of(mixers)
    defer_from(batch, model.spec, monkeypatch)
    return model, model_of(mixers).to(device)


def greedily(count):
    return Sampling(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)


def assert_greedy(model, ids, got):
    tokens, scores = greedy(model, ids, len(got.token_ids))
    assert got.token_ids == tokens
    assert [entry.value for entry in got.logprobs] == pytest.approx(scores, abs=2e-4)


def most_waiting(engine):
    """Collects the largest count after each pass."""
    held, seen = engine.cache.backlog, []
    advance = held.advance
    held.advance = lambda slots: (advance(slots), seen.append(held.counts.max()))
    return seen


def test_a_batch_that_shrinks_and_refills_and_the_snapshots_that_it_leaves(device, monkeypatch):
    model, tested = deferring(HYBRID, device, monkeypatch)
    engine = running_ahead(tested.engine(max_batch=2, max_context=64))
    seen = most_waiting(engine)
    requests = [(prompt(4 + n, n), greedily(count)) for n, count in enumerate((3, 9, 4))]
    for (ids, _), got in zip(requests, run_together(engine, requests), strict=True):
        assert_greedy(model, ids, got)
        turn = [*ids, *got.token_ids, 5]
        resumed = run(engine, turn, greedily(2))
        assert resumed.cached_tokens == len(turn) - 2
        assert_greedy(model, turn, resumed)
    assert max(seen) == backlog.PERIOD - 1
    assert_everything_came_back(engine)


def test_passes_with_drafts_come_between(device, monkeypatch):
    model, tested = deferring([SMALL], device, monkeypatch, batch=1)
    engine = tested.engine(tested, max_batch=1, max_context=64)
    seen, ids = most_waiting(engine), prompt(5)
    got = run(drafting(engine, cycle([False] * 3 + [True] * 2).__next__), ids, greedily(20))
    assert_greedy(model, ids, got)
    assert seen and engine.statistics().accepted_tokens


def test_a_preempted_request_leaves_nothing_in_its_slot(device, monkeypatch):
    model, tested = deferring([SMALL, ATTENTION], device, monkeypatch)
    engine = tested.engine(max_batch=2, max_context=128, snapshots=0)
    requests = [(prompt(62, n), greedily(6)) for n in range(2)]
    for request in requests:
        engine.submit(*request)
    engine.prefill_all()
    spare = CachedSequence(0, np.zeros(1, int))  # It leaves a page for only one to grow.
    engine.cache.reserve(spare, 64 * (len(engine.cache.free_pages) - 1))
    events = list(engine.drain())
    assert engine.statistics().preemptions == 1
    for number, (ids, _) in enumerate(requests):
        tokens = [token for e in events if e.request == number for token in e.token_ids]
        assert tokens == greedy(model, ids, 6)[0]


def test_a_state_that_is_read_or_forked_has_every_token(device, monkeypatch):
    model, tested = deferring([GROUPED], device, monkeypatch, batch=1)
    engine, ids = running_ahead(tested.engine(max_batch=2, max_context=64), False), prompt(5)
    request = engine._scheduler.running
    number, cache = engine.submit(ids, greedily(9)), engine.cache
    for read in (cache.read, lambda sequence: cache.read(cache.fork(sequence))):
        engine.step(), engine.step()
        sequence, state = request[number].sequence, model.new_state()
        assert cache.backlog.counts[sequence.slot] == 2
        with torch.no_grad():
            model(torch.tensor([request[number].tokens[: sequence.length]]), state)
        torch.testing.assert_close(read(sequence)["0.ssm"].cpu(), state.layers()[0]["ssm"])


def test_the_backlog_is_within_the_budget(device, monkeypatch):
    _, tested = deferring([SMALL, GROUPED], device, monkeypatch)
    cache = tested.engine(memory=2**15, max_batch=512, snapshots=0).cache
    held = [*(tensor for *_, tensor in cache.named_tensors()), *cache.backlog.updates.values()]
    assert 0.9 * 2**15 < sum(tensor.nbytes for tensor in held) <= 2**15


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes", [{"heads": 80}, {"heads": 16, "head_dim": 80, "state": 256, "groups": 8}], ids=str
)
def test_states_equal_those_that_are_written_at_every_token(sizes, dtype, monkeypatch):
    model, states = model_of([{"kind": "mamba2", **sizes}], 256).to("cuda", dtype), []
    for least in (0, 2**60):
        monkeypatch.setattr(backlog, "_LEAST_BYTES", least)
        engine = model.engine(max_batch=12, max_context=64, snapshots=0)
        assert bool(engine.cache.backlog) == (least == 0)
        for n in range(11):
            engine.submit(prompt(5, n), greedily(40).replace(logit_bias={n: 100}))
            engine.step()
        running = engine._scheduler.running.values()
        states.append(torch.stack([engine.cache.read(r.sequence)["0.ssm"] for r in running]))
    torch.testing.assert_close(*states, rtol=1e-5, atol=1e-7)
