"""From users' files to documents, token shards and packed rows. Nothing here imports torch."""

from longreach.data.corpus import Corpus, is_corpus
from longreach.data.documents import Reading, read_documents
from longreach.data.preparation import prepare

__all__ = ["Corpus", "Reading", "is_corpus", "prepare", "read_documents"]
