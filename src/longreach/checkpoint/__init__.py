"""A saved model: config.json, model.safetensors and the tokenizer's files.

Importing the package does not import torch, so that a spec can be read at once.
"""

from longreach.checkpoint.folder import write_model

__all__ = ["write_model"]
