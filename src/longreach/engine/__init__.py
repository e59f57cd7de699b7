"""Generation for many requests at once, token by token or block by block."""

from longreach.engine.engine import Engine
from longreach.engine.events import Completion, Event, Logprob, Statistics
from longreach.engine.settings import Sampling

__all__ = ["Completion", "Engine", "Event", "Logprob", "Sampling", "Statistics"]
