"""Other libraries' checkpoints. Importing the package does not import torch."""

from longreach.interop.families import identify, read_spec

__all__ = ["identify", "read_spec"]
