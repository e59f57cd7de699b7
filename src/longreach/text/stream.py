"""Decoding tokens as they arrive."""

from collections.abc import Iterable

from longreach.text.tokenizer import Tokenizer


class TextStream:
    """Turns arriving ids into pieces of text that never split a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The last piece's ids stay as context, because a token's text can depend on them.
        self._shown: list[int] = []
        self._pending: list[int] = []

    def push(self, ids: Iterable[int]) -> str:
        self._pending += ids
        text = self._pending_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._shown, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """Whatever is held back, once no more ids will come."""
        text = self._pending_text()
        self._shown, self._pending = self._shown + self._pending, []
        return text

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._shown + self._pending)[len(decode(self._shown)) :]
