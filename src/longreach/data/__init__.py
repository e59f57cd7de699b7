"""From users' files to documents, token shards and packed rows. Nothing here imports torch."""

from longreach.data.corpus import Corpus, is_corpus
from longreach.data.documents import PYTHON_DOCS, Reading, read_documents
from longreach.data.preparation import prepare, tokenizer_for

__all__ = [
    "PYTHON_DOCS",
    "Corpus",
    "Reading",
    "is_corpus",
    "prepare",
    "read_documents",
    "tokenizer_for",
]
