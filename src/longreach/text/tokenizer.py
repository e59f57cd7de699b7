"""The byte tokenizer, and any tokenizer in Hugging Face's format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from longreach.errors import LongreachError


class Tokenizer(ABC):
    """Has ids below `size`. A model's vocabulary may be larger, as with a mask token."""

    size: int
    eos_id: int | None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of plain text: spellings of special tokens stay text, and none is added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write whatever `load_tokenizer(folder)` needs."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and id 256 for the end of a document."""

    size = 257
    eos_id = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i < 256).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """A model folder without tokenizer files uses bytes."""


class SubwordTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, eos_id: int | None) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self.backend, self.eos_id = backend, eos_id
        self.size = max(backend.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def save(self, folder: Path) -> None:
        self.backend.save(str(folder / "tokenizer.json"))


def load_tokenizer(source: str | Path) -> Tokenizer:
    """`bytes`, or a folder that holds `tokenizer.json`."""
    if source == "bytes":
        return ByteTokenizer()
    path = Path(source) / "tokenizer.json"
    if not path.is_file():
        raise LongreachError(f"{path} does not exist")
    return SubwordTokenizer(tokenizers.Tokenizer.from_file(str(path)), None)
