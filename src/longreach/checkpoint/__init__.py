"""A saved model: config.json, model.safetensors and the tokenizer's files."""

from longreach.checkpoint.folder import read_model, write_model

__all__ = ["read_model", "write_model"]
