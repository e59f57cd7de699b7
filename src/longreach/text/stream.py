"""Tokens back to text, by one rule, whole or as they arrive.

Each token has bytes. A text is its tokens' bytes read as UTF-8, without special tokens, and without
the space that the tokenizer itself puts where a text opens. So decoding inverts encoding.
"""

import re
from codecs import utf_8_decode
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import tokenizers

if TYPE_CHECKING:
    from longreach.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800
T = TypeVar("T")


class Spelling:
    """The bytes of tokens, which need not be whole characters.

    `pieces` has each token's share of a text. `marks_start` says that the tokenizer opens a text
    with a space, as SentencePiece does, and some do so again after each of `reopening`.
    `whole` has the text of a token that is whole characters and not reopening, or else "".
    """

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._backend = backend = tokenizer.backend
        self._special, self._added = tokenizer.specials.names, backend.get_added_tokens_decoder()
        self._byte_level = self._decoded(["Ġ"]) == " "
        self._byte_fallback = self._decoded(["<0x41>"]) == "A"
        self.pieces = _Table(self._piece, tokenizer.size, b"")
        self.whole = _Table(self._whole, tokenizer.size, "")
        self.marks_start = self._within_text("a") != b"a" or self._spaced(self._ids("a"))
        self.reopening = frozenset(filter(self._reopens, self._added if self.marks_start else ()))

    def join(self, ids: Iterable[int], opening: bool) -> tuple[bytes, bool]:
        """The bytes of `ids`, which may be `opening` a text, and whether the next token would."""
        parts, pieces, reopening = [], self.pieces, self.reopening
        if not (opening or reopening):
            return b"".join(map(pieces.__getitem__, ids)), False
        for token in ids:
            piece = pieces[token]
            if opening and piece:
                piece, opening = piece.removeprefix(b" "), False
            opening = opening or token in reopening
            parts.append(piece)
        return b"".join(parts), opening

    def opens_after(self, ids: Sequence[int]) -> bool:
        for token in map(int, reversed(ids)):
            if token in self.reopening or self.pieces[token]:
                return token in self.reopening
        return self.marks_start

    def text(self, token: int) -> str:
        r"""The token's text, or if it is part of a character its bytes, as in `bytes:\xe2\x82`."""
        raw = self.bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _piece(self, token: int) -> bytes:
        name = None if token in self._special else self._backend.id_to_token(token)
        if name is None:
            return b""
        if self._byte_level:
            if token in self._added and self._backend.model.token_to_id(name) is None:
                return name.encode()
            return b"".join(_byte_of_letter().get(letter) or letter.encode() for letter in name)
        if self._byte_fallback and (match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", name)):
            return bytes.fromhex(match[1])
        return self._within_text(name)

    def _whole(self, token: int) -> str:
        with suppress(UnicodeDecodeError):
            return "" if token in self.reopening else self.pieces[token].decode()
        return ""

    def _within_text(self, name: str) -> bytes:
        """What the decoder makes of a token that is neither first nor last."""
        whole, last = self._decoded(["a", name, "a"]), self._decoded(["a", "a"])[1:]
        return whole[1:].removesuffix(last).encode()

    def _decoded(self, names: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(names) if decoder is None else decoder.decode(names)

    def _reopens(self, token: int) -> bool:
        """Whether a space after this added token is the tokenizer's, and a real one is another."""
        content = self._added[token].content
        ids = self._ids(f"{content}a")
        return ids[:1] == [token] and self._spaced(ids[1:]) and ids != self._ids(f"{content} a")

    def _spaced(self, ids: list[int]) -> bool:
        return bool(ids) and self.pieces[ids[0]].startswith(b" ")

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def bytes(self, token: int) -> bytes:
        """As a list of tokens shows it: a special token is its own name."""
        return self._special[token].encode() if token in self._special else self.pieces[token]


class _Table(dict[int, T]):
    """A table that fills as it is read. An id that the tokenizer lacks has the `empty` entry."""

    def __init__(self, entry: Callable[[int], T], size: int, empty: T) -> None:
        self._entry, self._size, self._empty = entry, size, empty

    def __missing__(self, token: int) -> T:
        known = 0 <= token < self._size
        return self.setdefault(token, self._entry(token)) if known else self._empty


class TextStream:
    """Turns arriving ids into pieces of text that continue `prompt`, and never split a character.

    A special token has no text, but a stop string may spell one. Such a token comes out as a mark
    that no text can hold: look for `stops` in the pieces, and show them `unmarked`. The special
    tokens in `spelled` come out as their names, which stay.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        spelled: Collection[int] = (),
    ) -> None:
        self._join, self._opening = tokenizer.spelling.join, tokenizer.spelling.opens_after(prompt)
        self._held, self._whole, specials = b"", tokenizer.spelling.whole, tokenizer.specials
        self._marks = {token: specials.names[token] for token in spelled if token in specials.names}

        def mark(match: re.Match[str]) -> str:
            token = specials.ids[match[0]]
            return self._marks.setdefault(token, chr(_FIRST_SURROGATE + len(self._marks)))

        marked = [specials.pattern.sub(mark, stop) for stop in stops]
        self.stops = tuple(dict.fromkeys([*stops, *marked]))
        self._hidden = {ord(mark): None for t, mark in self._marks.items() if t not in spelled}

    def push(self, ids: Sequence[int]) -> str:
        """The text that `ids` complete, which may be none yet."""
        if len(ids) == 1 and not (self._held or self._opening) and (text := self._whole[ids[0]]):
            return text
        return "".join(map(self._marked, ids)) if self._marks else self._read(ids)

    def flush(self) -> str:
        """Whatever is held back, once no more ids will come."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")

    def unmarked(self, text: str) -> str:
        return text.translate(self._hidden) if self._hidden else text

    def _marked(self, token: int) -> str:
        return self._read([token]) + self._marks.get(token, "")

    def _read(self, ids: Iterable[int]) -> str:
        new, self._opening = self._join(ids, self._opening)
        data = self._held + new
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text


@cache
def byte_letters() -> list[str]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    others = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
    return [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]


@cache
def _byte_of_letter() -> dict[str, bytes]:
    return {letter: bytes([byte]) for byte, letter in enumerate(byte_letters())}


class MessageText:
    """A chat reply's text, piece by piece, as it will stand in the conversation.

    A space that only joins it to the template is cut.
    """

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._opening: list[int] | None = []  # the tokens so far, until some text has come

    def add(self, text: str, tokens: Sequence[int]) -> str:
        if self._opening is None:
            return text
        opening = [*self._opening, *tokens]
        self._opening = None if text else opening
        own = self._tokenizer.template and self._tokenizer.decode(opening).startswith(" ")
        return text if own else text.removeprefix(" ")
