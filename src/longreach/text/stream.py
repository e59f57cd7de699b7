"""Tokens as they arrive: their running text, a chat reply's text, and each one's own bytes."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from longreach.text.tokenizer import ByteTokenizer, Tokenizer

_UNFINISHED = "\ufffd"
_LONGEST_CONTEXT = 16
_LONGEST_CHARACTER = 4  # in bytes, and so in ids


class TextStream:
    """Turns arriving ids into pieces of text that never split a character.

    A token's text can depend on the one before: SentencePiece drops the space that opens a text.
    Give the `prompt` for pieces that continue it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._window: list[int] = []
        self._shown = 0
        self._restart(list(prompt[-_LONGEST_CONTEXT:]), fallback=[])

    def push(self, ids: Iterable[int]) -> str:
        """The text that `ids` complete, which may be none yet."""
        self._window += ids
        text = self._decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        piece = whole[self._shown :]
        if piece and whole == text:
            self._restart(self._window, fallback=self._window)
            return piece
        self._shown += len(piece)
        return piece + self._release_broken(text) if len(self._window) > _LONGEST_CONTEXT else piece

    def flush(self) -> str:
        """Whatever is held back, once no more ids will come."""
        piece = self._decode(self._window)[self._shown :]
        self._shown += len(piece)
        return piece

    def _release_broken(self, text: str) -> str:
        """The start of a long run of invalid bytes, which no later id can make a character of."""
        kept = self._window[-_LONGEST_CHARACTER:]
        start, end = self._decode(self._window[:-_LONGEST_CHARACTER]), self._decode(kept)
        if not end or start + end != text:
            return ""
        piece = start[self._shown :]
        self._window, self._shown = kept, max(0, self._shown - len(start))
        return piece

    def _restart(self, ids: list[int], fallback: list[int]) -> None:
        """Keep as context the shortest end of `ids` that is some text, and whole characters."""
        for count in range(1, min(len(ids), _LONGEST_CONTEXT) + 1):
            text = self._decode(ids[-count:])
            if text and _UNFINISHED not in (text[0], text[-1]):
                self._window, self._shown = ids[-count:], len(text)
                return
        self._window, self._shown = fallback, len(self._decode(fallback))


class MessageText:
    """A chat reply's text, piece by piece, as it will stand in the conversation."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._opening: list[int] | None = []  # the tokens so far, until some text has come

    def add(self, text: str, tokens: Sequence[int]) -> str:
        if self._opening is None:
            return text
        opening = [*self._opening, *tokens]
        self._opening = None if text else opening
        return self._tokenizer.reply_text(text, opening)


class Spelling:
    """The bytes of single tokens, which need not be whole characters.

    Reads byte-level BPE's and SentencePiece's notations. A special token is its own name.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = backend = tokenizer.backend
        self._added = set(backend.get_added_tokens_decoder())
        self._byte_level = backend.decoder is not None and backend.decoder.decode(["Ġ"]) == " "

    def bytes(self, token: int) -> bytes:
        name = self._backend.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if self._byte_level:
            return b"".join(_byte_of_letter().get(letter) or letter.encode() for letter in name)
        if match := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(match[1])
        return name.replace("▁", " ").encode()

    def text(self, token: int) -> str:
        r"""The token's text, or if it is part of a character its bytes, as in `bytes:\xe2\x82`."""
        raw = self.bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


@cache
def _byte_of_letter() -> dict[str, bytes]:
    letters = ByteTokenizer(end_of_text=False).backend.get_vocab()
    return {letter: bytes([byte]) for letter, byte in letters.items()}
