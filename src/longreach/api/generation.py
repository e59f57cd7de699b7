"""Turns a caller's prompts and settings into an engine's requests, and its events into results."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from longreach.engine import Completion, Event, Sampling
from longreach.errors import LongreachError
from longreach.state import State
from longreach.text import Tokenizer

Prompt = str | Sequence[int]


def sampling_for(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Sampling:
    """`settings`, and for the rest what the checkpoint recommends. None counts as not given."""
    # A misspelt name is kept even with None, so that it is refused.
    given = {k: v for k, v in settings.items() if v is not None or k not in Sampling.model_fields}
    return Sampling.parse(tokenizer.defaults | given)


def requests(
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling | Sequence[Sampling],
    state: State | None,
) -> list[tuple[Sequence[int], Sampling]]:
    """Each prompt's ids and settings. Text that continues a state does not open a document."""
    if isinstance(prompts, str) or not all(isinstance(prompt, Sized) for prompt in prompts):
        raise LongreachError("prompts must be a list of texts, or of lists of token ids")
    each = list(sampling) if isinstance(sampling, Sequence) else [sampling] * len(prompts)
    if len(each) != len(prompts) or not all(isinstance(one, Sampling) for one in each):
        raise LongreachError(f"give one Sampling, or one for each of the {len(prompts)} prompts")
    encode = tokenizer.encode_after if state and any(state.lengths) else tokenizer.encode_prompt
    return [(_ids(prompt, encode), one) for prompt, one in zip(prompts, each, strict=True)]


def check_draft_tokenizer(target: Tokenizer, draft: Tokenizer) -> None:
    if draft.fingerprint != target.fingerprint:
        raise LongreachError("a draft model needs the same tokenizer as its target")


def scored_pairs(
    tokenizer: Tokenizer, pairs: Iterable[tuple[Prompt, Prompt]]
) -> list[tuple[Sequence[int], Sequence[int]]]:
    """The ids of each (context, continuation). Only the context opens a document."""
    listed = list(pairs)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in listed):
        raise LongreachError("pairs must be a list of (context, continuation)")
    return [_scored_pair(tokenizer, *pair) for pair in listed]


def collect(events: Iterable[Event], count: int) -> list[Completion]:
    """The completions of the requests numbered 0 to `count` − 1."""
    by_request: list[list[Event]] = [[] for _ in range(count)]
    for event in events:
        by_request[event.request].append(event)
    return [Completion.of(own) for own in by_request]


def warning_if_cut(events: Iterable[Event], sampling: Sampling) -> Iterator[Event]:
    """For a caller who gets only text, and would take it to fit its grammar."""
    for event in events:
        if event.finish == "length" and (sampling.json_schema or sampling.grammar):
            logging.getLogger("longreach").warning(
                "reply %d was cut off by max_tokens, %d, and may not fit its %s",
                event.request, sampling.max_tokens, "grammar" if sampling.grammar else "schema",
            )  # fmt: skip
        yield event


def _ids(prompt: Prompt, encode: Callable[[str], list[int]]) -> Sequence[int]:
    return encode(prompt) if isinstance(prompt, str) else prompt


def _scored_pair(
    tokenizer: Tokenizer, context: Prompt, continuation: Prompt
) -> tuple[Sequence[int], Sequence[int]]:
    if not isinstance(continuation, str):
        return _ids(context, tokenizer.encode_prompt), continuation
    if isinstance(context, str):
        return tokenizer.encode_pair(context, continuation)
    if not tokenizer.decode_bytes(context):
        return context, tokenizer.encode(continuation, special=True)
    return context, tokenizer.encode_after(continuation, context)
