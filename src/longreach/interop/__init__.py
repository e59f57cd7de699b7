"""Other libraries' checkpoints. Importing the package does not import torch."""

from longreach.interop.families import read_quantization, read_spec, stated_context

__all__ = ["read_quantization", "read_spec", "stated_context"]
