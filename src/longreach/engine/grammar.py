"""Compiles a JSON schema or Lark grammar with llguidance, over a tokenizer's own bytes."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import count
from threading import Lock
from time import perf_counter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from longreach.errors import LongreachError
from longreach.text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILED = 256
# A grammar gets another lane for every few requests, while compiling them all takes little time.
_MOST_LANES, _REQUESTS_A_LANE, _SECONDS_FOR_LANES = 16, 4, 0.1
_lane_numbers = count(1)
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# To force its own spelling of fixed text, llguidance would call Python from every thread.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'


def with_spacing(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with the spacing of `json.dumps`, unless it has an `x-guidance` of its own.

    Where any whitespace is allowed, a model can write it until `max_tokens`.
    """
    return {"x-guidance": _SPACING, **schema}


class Compiled:
    """A grammar. Only one that `rolls_back` can check drafts.

    Copies of a matcher share its lexer, and take turns under a lock. So a grammar in demand is
    compiled several times, and the matchers of different *lanes* can work in parallel.
    """

    def __init__(self, build: Callable[[], "LLMatcher"]) -> None:
        began, self._build, self._started = perf_counter(), build, 0
        self._lanes = [(build(), next(_lane_numbers))]
        self._most = min(_MOST_LANES, 1 + int(_SECONDS_FOR_LANES / (perf_counter() - began)))
        trial = self._lanes[0][0].deep_copy()
        first = np.flatnonzero(np.frombuffer(trial.compute_logit_bias(), np.uint8))
        if trial.is_error():
            message = trial.get_error().strip()
            raise LongreachError(message.replace("NoExtensionBias", "no text fits it"))
        self.rolls_back = trial.consume_token(int(first[0])) and trial.rollback(1)

    def start(self) -> tuple["LLMatcher", int]:
        """A new matcher, and the number of its lane."""
        index = self._started // _REQUESTS_A_LANE % self._most
        self._started += 1
        if index == len(self._lanes):
            self._lanes.append((self._build(), next(_lane_numbers)))
        matcher, lane = self._lanes[index]
        return matcher.deep_copy(), lane


class Grammars:
    """The grammars over the ids below `limit`. Any thread may `compile`, which frees the GIL."""

    def __init__(self, tokenizer: Tokenizer | None, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._vocabulary: LLTokenizer | None = None
        self._building = Lock()
        self._recent = lru_cache(_COMPILED)(_compile)

    def compile(self, json_schema: str | None, lark: str | None) -> Compiled | None:
        if not (json_schema or lark):
            return None
        if not self._tokenizer:
            raise LongreachError("json_schema and grammar need a tokenizer")
        name = "json_schema" if lark is None else "grammar"
        try:
            with self._building:
                self._vocabulary = self._vocabulary or _vocabulary(self._tokenizer, self._limit)
            return self._recent(self._vocabulary, json_schema, lark)
        except ModuleNotFoundError:
            raise LongreachError(
                f"{name} needs llguidance: pip install 'longreach[serve]'"
            ) from None
        except LongreachError as error:
            raise LongreachError(f"{name}: {error}") from None


def _compile(vocabulary: "LLTokenizer", json_schema: str | None, lark: str | None) -> Compiled:
    from llguidance import LLMatcher, LLParserLimits

    if lark is None:
        lark = f"start: %json {json.dumps(with_spacing(json.loads(json_schema or '{}')))}"
    source = json.dumps({"grammars": [{"lark_grammar": lark + _ANY_SPELLING}]})
    limits = LLParserLimits(verbose_errors=False)
    try:
        return Compiled(partial(LLMatcher, vocabulary, source, log_level=0, limits=limits))
    except LongreachError as error:
        if not json_schema:
            raise
        # A schema's author never saw the line of Lark that holds it.
        raise LongreachError(str(error).split("\n")[0].split("): ", 1)[-1]) from None


def _vocabulary(tokenizer: Tokenizer, limit: int) -> "LLTokenizer":
    """llguidance needs an end token, so one follows the last id. It is never sampled."""
    from llguidance import LLTokenizer

    special = [token for token in tokenizer.specials.names if token < limit]
    described: Any = SimpleNamespace(
        is_tokenizer_wrapper=True,
        tokens=[*map(tokenizer.spelling.bytes, range(limit)), b"<end of grammar>"],
        special_token_ids=[*special, limit],
        bos_token_id=None,
        eos_token_id=limit,
    )
    ends = [token for token in sorted(tokenizer.stop_ids) if token < limit]
    return LLTokenizer(described, eos_token=ends or limit)
