"""Turns a request's tokens into text, and decides where it ends."""

from collections.abc import Sequence

from longreach.engine.events import Finish
from longreach.engine.settings import Sampling
from longreach.errors import LongreachError
from longreach.text import MissingTokenizer, TextStream, Tokenizer


class Transcript:
    """Releases text once no stop string can begin in it."""

    def __init__(
        self, tokenizer: Tokenizer | None, prompt: Sequence[int], sampling: Sampling
    ) -> None:
        self._stream = None
        if tokenizer and not isinstance(tokenizer, MissingTokenizer):
            self._stream = TextStream(tokenizer, prompt)
        elif sampling.stop:
            raise LongreachError("stop strings need a tokenizer")
        self._stops = sampling.stop
        self._stop_ids = set(sampling.stop_token_ids)
        if tokenizer and not sampling.ignore_eos:
            self._stop_ids.update(tokenizer.stop_ids)
        self._room = sampling.max_tokens
        self._held = ""

    def extend(self, tokens: Sequence[int]) -> tuple[int, str, Finish | None]:
        """How many of `tokens` are output, the text that is now final, and why it ends here."""
        taken = 0
        finish: Finish | None = None
        for token in tokens[: self._room]:
            if token in self._stop_ids:
                finish = "stop"
                break
            taken += 1
            if self._stream and self._add(self._stream.push([token])):
                return taken, self._held, "stop"
        self._room -= taken
        if finish or not self._room:
            stopped = self._stream is not None and self._add(self._stream.flush())
            return taken, self._held, "stop" if stopped else finish or "length"
        final = self._undecided() if self._stops else len(self._held)
        text, self._held = self._held[:final], self._held[final:]
        return taken, text, None

    def _add(self, piece: str) -> bool:
        """Hold `piece`. If it completes a stop string, cut the text there and say so."""
        self._held += piece
        if not self._stops:
            return False
        found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
        if found:
            self._held = self._held[: min(found)]
        return bool(found)

    def _undecided(self) -> int:
        """Where the held text could still grow into a stop string."""
        held = self._held
        for start in range(len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return start
        return len(held)
