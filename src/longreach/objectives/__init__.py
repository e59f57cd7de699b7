"""Training losses."""

from longreach.objectives.autoregressive import NextToken
from longreach.objectives.objective import Batch, Objective, Problem, Score, score

__all__ = ["Batch", "NextToken", "Objective", "Problem", "Score", "score"]
