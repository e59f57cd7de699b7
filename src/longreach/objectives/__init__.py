"""Training losses, and the likelihood of a continuation."""

from longreach.objectives.autoregressive import NextToken
from longreach.objectives.block_diffusion import AllBlocks
from longreach.objectives.choice import objective_for
from longreach.objectives.likelihood import Likelihood, likelihoods
from longreach.objectives.objective import Batch, Objective, Problem, Score, score

__all__ = [
    "AllBlocks",
    "Batch",
    "Likelihood",
    "NextToken",
    "Objective",
    "Problem",
    "Score",
    "likelihoods",
    "objective_for",
    "score",
]
