"""What sequences remember between steps, and the description of one step."""

from longreach.state.cache import Cache, CachedSequence
from longreach.state.state import State
from longreach.state.step import History, Rows, Sequences, Step

__all__ = ["Cache", "CachedSequence", "History", "Rows", "Sequences", "State", "Step"]
