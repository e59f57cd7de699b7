"""Text and conversations to token ids, and back. No torch."""

from longreach.text.chat import Chat
from longreach.text.loading import TOKENIZER, MissingTokenizer, load_tokenizer, read_tokenizer
from longreach.text.stream import MessageText, Spelling, TextStream
from longreach.text.subword import SubwordTokenizer
from longreach.text.tokenizer import (
    ByteTokenizer,
    Tokenizer,
    TooManyTokens,
    byte_tokenizer,
    split_joined,
)
from longreach.text.turns import BadConversation, Conversation, Turns, encode_conversations

__all__ = [
    "TOKENIZER",
    "BadConversation",
    "ByteTokenizer",
    "Chat",
    "Conversation",
    "MessageText",
    "MissingTokenizer",
    "Spelling",
    "SubwordTokenizer",
    "TextStream",
    "Tokenizer",
    "TooManyTokens",
    "Turns",
    "byte_tokenizer",
    "encode_conversations",
    "load_tokenizer",
    "read_tokenizer",
    "split_joined",
]
