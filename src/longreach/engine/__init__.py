"""Generation for many requests at once, token by token or block by block."""

from longreach.engine.engine import Engine
from longreach.engine.request import Completion, Detokenizer, Event, Logprob, Sampling, Statistics

__all__ = ["Completion", "Detokenizer", "Engine", "Event", "Logprob", "Sampling", "Statistics"]
