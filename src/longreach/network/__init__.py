"""The stack of blocks."""

from longreach.network.mup import parameter_groups
from longreach.network.network import Network, Output

__all__ = ["Network", "Output", "parameter_groups"]
