"""Generation for a fixed list of prompts, on an engine that is just large enough for it."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from longreach.engine import Completion, Engine, Event, Sampling
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.text import Tokenizer

Prompt = str | Sequence[int]

_MAX_BATCH = 64
_SNAPSHOTS = 8


def sampling_for(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Sampling:
    """`settings`, and for the rest what the checkpoint recommends. None counts as not given."""
    recommended = dict(tokenizer.defaults)
    for name in recommended.keys() - Sampling.model_fields.keys():
        logging.getLogger("longreach").warning(
            "the checkpoint recommends %s=%s, which is not applied", name, recommended.pop(name)
        )
    given = {k: v for k, v in settings.items() if v is not None or k not in Sampling.model_fields}
    return Sampling.parse(recommended | given)


def start(
    network: Network,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling | Sequence[Sampling],
    draft: Literal["ngram"] | Network | None,
    watch: bool,
    options: Mapping[str, Any],
) -> Iterator[Event]:
    """Check and queue every prompt now. An event's `request` is its prompt's index."""
    if isinstance(prompts, str) or not all(hasattr(prompt, "__len__") for prompt in prompts):
        raise LongreachError("prompts must be a list of texts, or of lists of token ids")
    each = [sampling] * len(prompts) if isinstance(sampling, Sampling) else list(sampling)
    if len(each) != len(prompts):
        raise LongreachError(f"there are {len(prompts)} prompts, but {len(each)} settings")
    if not each:
        return iter(())
    encoded = [tokenizer.encode_prompt(p) if isinstance(p, str) else p for p in prompts]
    requests = list(zip(encoded, each, strict=True))
    sized = {
        "max_batch": min(len(requests), _MAX_BATCH),
        "max_context": max(1, *(len(ids) + settings.max_tokens for ids, settings in requests)),
        "snapshots": _SNAPSHOTS if len(requests) > 1 else 0,
    }
    engine = Engine(network, tokenizer, draft, **{**sized, **options})
    for ids, settings in requests:
        engine.submit(ids, settings, watch=watch)
    return engine.drain()


def collect(events: Iterable[Event], count: int) -> list[Completion]:
    by_request: list[list[Event]] = [[] for _ in range(count)]
    for event in events:
        by_request[event.request].append(event)
    return [Completion.of(own) for own in by_request]
