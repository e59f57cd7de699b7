"""What `Model.generate` and its engine do with real text: a repeated call, a crowd, and drafts."""

import textwrap
from statistics import median
from time import perf_counter
from typing import Any

import torch

from longreach.api.model import Draft, Model
from longreach.engine import Completion, Engine, Sampling

_TOPICS = ["a lighthouse", "the rain", "a chess game", "an old map", "a night train", "a garden"]
_COPIED = " ".join((textwrap.TextWrapper.__doc__ or "").split())
# Each is a message and the opening of its reply, without which a small model does not copy.
_TASKS = {
    "prose": ("Write a long story about a lighthouse keeper.", ""),
    "code": ("Write a Python class for a binary search tree, with insert, search and delete.", ""),
    "copy": (f"Repeat this text exactly:\n\n{_COPIED}", " ".join(_COPIED.split()[:24])),
}
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
# Too long to finish, so that constrained requests write as many tokens as the others.
_SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": _PERSON,
        "required": list(_PERSON),
        "additionalProperties": False,
    },
}
_REPEATED_TOKENS = 44


def repeated_call(model: Model) -> dict[str, float]:
    """Seconds for a short `generate`: with a new engine, and then on another prompt."""
    seconds: list[float] = []
    for topic in _TOPICS[:3]:  # The first call compiles the kernels.
        if len(seconds) < 2:
            model.release_engine()
        began = perf_counter()
        model.generate(f"Here is {topic}", max_tokens=_REPEATED_TOKENS, ignore_eos=True, seed=0)
        seconds.append(perf_counter() - began)
    model.release_engine()
    return {"first_call_seconds": seconds[1], "second_call_seconds": seconds[2]}


def crowd(model: Model, batch: int, max_tokens: int) -> dict[str, float]:
    """Tokens a second, prefill and text included, with an event for every token."""
    asked = (f"Story {n}: write about {_TOPICS[n % len(_TOPICS)]}." for n in range(batch))
    prompts = [_chat(model, text) for text in asked]
    engine = model.engine(max_batch=batch, max_context=max(map(len, prompts)) + max_tokens)

    def rate(tokens: int, schema: dict[str, Any] | None) -> float:
        free = Sampling(max_tokens=tokens, ignore_eos=True)
        kinds = free, free.replace(json_schema=schema)
        requests = [(ids, kinds[n % 2].replace(seed=n)) for n, ids in enumerate(prompts)]
        return 1 / _seconds_a_token(engine, requests)

    schemas = {"tokens_per_second": None, "half_under_schema_tokens_per_second": _SCHEMA}
    rate(min(2, max_tokens), _SCHEMA)
    return {name: rate(max_tokens, schema) for name, schema in schemas.items()}


def drafts(
    model: Model, draft: Draft, max_tokens: int, runs: int = 3
) -> dict[str, dict[str, float]]:
    """Greedy decoding of one request for each task, with and without drafts in turn."""
    prompts = {task: _chat(model, *texts) for task, texts in _TASKS.items()}
    context = max(map(len, prompts.values())) + max_tokens
    options = {"max_batch": 1, "max_context": context, "snapshots": 0}
    plain, drafting = model.engine(None, **options), model.engine(draft, **options)
    for engine in (plain, drafting):
        engine.warm_up()
    results, sampling = {}, Sampling(max_tokens=max_tokens, temperature=0)
    for task, ids in prompts.items():
        before = drafting.statistics()
        times = [
            [
                _seconds_a_token(engine, [(ids, sampling)], prefill=False)
                for engine in (plain, drafting)
            ]
            for _ in range(runs)
        ]
        after, (without, with_drafts) = drafting.statistics(), map(median, zip(*times, strict=True))
        results[task] = {
            "tokens": (after.generated_tokens - before.generated_tokens) / runs,
            "drafted": (after.drafted_tokens - before.drafted_tokens) / runs,
            "accepted": (after.accepted_tokens - before.accepted_tokens) / runs,
            "plain_ms": 1e3 * without,
            "drafting_ms": 1e3 * with_drafts,
            "speedup": without / with_drafts,
        }
        if isinstance(draft, Model):
            plain.submit(ids, sampling)
            reply = Completion.of(list(plain.drain())).token_ids
            results[task]["acceptance"] = _acceptance(draft, ids, reply)
    return results


@torch.no_grad()
def _acceptance(draft: Model, prompt: list[int], reply: list[int]) -> float:
    """The share of a reply's tokens that the draft model would guess, had it drafted them all."""
    if not reply:
        return 0.0
    guesses = draft(torch.tensor([prompt + reply[:-1]]), last=len(reply))[0].argmax(1)
    return float((guesses.cpu() == torch.tensor(reply)).float().mean())


def _chat(model: Model, text: str, opening: str = "") -> list[int]:
    ids = model.tokenizer.encode_chat([{"role": "user", "content": text}])
    return ids + model.tokenizer.encode_after(opening, ids)


def _seconds_a_token(
    engine: Engine, requests: list[tuple[list[int], Sampling]], prefill: bool = True
) -> float:
    began = perf_counter()
    for request in requests:
        engine.submit(*request)
    if not prefill:
        engine.prefill_all()
        began = perf_counter()
    tokens = sum(len(event.token_ids) for event in engine.drain())
    seconds = perf_counter() - began
    engine.clear_prefixes()
    return seconds / max(1, tokens)
