"""A saved model: its config, weights and tokenizer. Importing the package imports no torch."""

from longreach.checkpoint.folder import write_model

__all__ = ["write_model"]
