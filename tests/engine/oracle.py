"""Greedy decoding with no cache and no engine: the whole text through the model, every time."""

import random

import torch

from longreach.engine import Completion
from longreach.engine.speculation import SpeculativeDecoder


def prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(256) for _ in range(length)]


@torch.no_grad()
def greedy(model, ids, count, steps=None, threshold=None, choose=None):
    """The next `count` tokens, and the log-probability that each had when it was chosen.

    `choose` maps a block's masked places to those to reveal, in place of the likeliest.
    """
    ids, start, scores = list(ids), len(ids), {}
    size, mask = model.spec.block_size, model.spec.mask_token_id

    def logprobs():
        return model(torch.tensor([ids]))[0, :, :mask].log_softmax(1)

    while len(ids) < start + count:
        if mask is None:
            scores[len(ids)], best = logprobs()[-1].max(0)
            ids.append(int(best))
            continue
        masked = list(range(len(ids), len(ids) + size - len(ids) % size))
        ids += [mask] * len(masked)
        for share in torch.arange(len(masked)).tensor_split(steps or len(masked)):
            if not masked:
                break
            values, best = logprobs().max(1)
            masked.sort(key=lambda at: -values[at])
            sure = 0 if threshold is None else sum(values[at].exp() >= threshold for at in masked)
            for at in choose(masked) if choose else masked[: max(len(share), sure)]:
                ids[at], scores[at] = int(best[at]), values[at]
                masked.remove(at)
    return ids[start : start + count], [float(scores[start + i]) for i in range(count)]


def run(engine, ids, sampling, **keywords):
    engine.submit(ids, sampling, **keywords)
    return Completion.of(list(engine.drain()))


def run_together(engine, requests):
    """Each request's completion."""
    submitted = [engine.submit(ids, sampling) for ids, sampling in requests]
    events = list(engine.drain())
    return [Completion.of([e for e in events if e.request == one]) for one in submitted]


def running_ahead(engine, ahead=True):
    """The engine as it runs on a GPU: a pass is launched before the last one's tokens are read."""
    engine._runs_ahead = ahead
    return engine


def drafting(engine, decide=lambda: True):
    """The engine drafts when `decide` says so, and not by the clock."""
    if isinstance(engine._decoder, SpeculativeDecoder):
        engine._decoder._pays, engine._decoder.plans_ahead = lambda margin: decide(), False
    return engine


def cramped(model, draft=None, **options):
    """An engine with 11 pages. Two prompts of 250 tokens start, and cannot both grow by 80."""
    spec, caches = model.spec, 2 if draft is model else 1
    memory = caches * (3 * spec.slot_bytes(4) + 12 * 64 * spec.token_bytes(4))
    snapshots = 0 if spec.slot_bytes() else 2
    return model.engine(
        draft, memory=memory, max_batch=2, max_context=384, snapshots=snapshots, **options
    )


def poison(engine):
    """Fill every free slot and page with NaN."""
    cache = engine.cache
    for _, paged, tensor in cache.named_tensors():
        if tensor.is_floating_point():
            tensor[cache.free_pages if paged else cache.free_slots] = torch.nan


def assert_everything_came_back(engine):
    load = engine.statistics()
    assert (load.waiting, load.running, load.slots_used, load.pages_used) == (0, 0, 0, 0)
    engine.clear_prefixes()
    cache = engine.cache
    # All but the slot and the page that pad batches.
    assert sorted(cache.free_slots) == list(range(1, cache.slot_count))
    assert sorted(cache.free_pages) == list(range(1, cache.page_count))
