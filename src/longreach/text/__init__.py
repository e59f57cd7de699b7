"""Text and conversations to token ids, and back. No torch."""

from longreach.text.files import load_tokenizer
from longreach.text.stream import TextStream
from longreach.text.subword import SubwordTokenizer
from longreach.text.tokenizer import ByteTokenizer, Tokenizer, byte_tokenizer

__all__ = [
    "ByteTokenizer",
    "SubwordTokenizer",
    "TextStream",
    "Tokenizer",
    "byte_tokenizer",
    "load_tokenizer",
]
