"""The stack of blocks."""

from longreach.network.network import Network, Output

__all__ = ["Network", "Output"]
