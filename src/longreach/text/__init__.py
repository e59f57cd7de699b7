"""Text to token ids and back."""

from longreach.text.stream import TextStream
from longreach.text.tokenizer import ByteTokenizer, SubwordTokenizer, Tokenizer, load_tokenizer

__all__ = ["ByteTokenizer", "SubwordTokenizer", "TextStream", "Tokenizer", "load_tokenizer"]
