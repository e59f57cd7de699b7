"""Other libraries' checkpoints. Importing the package does not import torch."""

from longreach.interop.registry import read_spec

__all__ = ["read_spec"]
