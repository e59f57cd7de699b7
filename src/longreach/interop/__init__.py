"""Other libraries' checkpoints. Importing the package does not import torch."""

from longreach.interop.families import read_spec, stated_context

__all__ = ["read_spec", "stated_context"]
