"""The bytes of single tokens, which need not be whole characters."""

import re
from functools import cache

from longreach.text.tokenizer import ByteTokenizer, Tokenizer


class Spelling:
    """Reads byte-level BPE's and SentencePiece's notations. A special token is its own name."""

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
