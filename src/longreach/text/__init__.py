"""Text and conversations to token ids, and back. No torch."""

from longreach.text.loading import TOKENIZER, MissingTokenizer, load_tokenizer, read_tokenizer
from longreach.text.stream import MessageText, Spelling, TextStream
from longreach.text.subword import SubwordTokenizer
from longreach.text.tokenizer import ByteTokenizer, Tokenizer, byte_tokenizer

__all__ = [
    "TOKENIZER",
    "ByteTokenizer",
    "MessageText",
    "MissingTokenizer",
    "Spelling",
    "SubwordTokenizer",
    "TextStream",
    "Tokenizer",
    "byte_tokenizer",
    "load_tokenizer",
    "read_tokenizer",
]
