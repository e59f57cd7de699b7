"""What a reader must know before quoting a verdict."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from longreach.evals.compare.runs import Run

UNSEARCHED = "learning rates not searched"
AT_EDGE = "best rate at the edge of the search"
UNCONVERGED = "far from convergence"
OTHER_SAMPLES = "scored on different samples"
DIVERGED = "diverged runs left out"

# Half of the compute-optimal 20.
_FEWEST_TOKENS_A_PARAMETER = 10
_FEWEST_TASK_STEPS, _SOLVED, _WIDEST_SPREAD = 1000, 0.95, 0.5
# A rate's decay alone takes a few percent off. A loss near zero can halve to no effect.
_STEEP_SHARE, _STEEP_NATS = 0.05, 0.02


def unconverged(runs: Sequence[Run]) -> Iterator[str]:
    """Signs that more training would change an arm's score. Their absence proves nothing."""
    if not runs:
        return
    first, scores = runs[0], [run.score or 0.0 for run in runs]
    if first.trial.task is None:
        few = first.tokens < _FEWEST_TOKENS_A_PARAMETER * first.identity.spec.parameter_count()
        if few and first.config.init is None:
            yield f"under {_FEWEST_TOKENS_A_PARAMETER} tokens a parameter"
    elif max(scores) - min(scores) > _WIDEST_SPREAD:
        yield "only some seeds have learnt the task"
    elif first.config.budget.steps < _FEWEST_TASK_STEPS and fmean(scores) < _SOLVED:
        yield f"the task is unsolved after fewer than {_FEWEST_TASK_STEPS:,} steps"
    curves = [[loss for _, loss in run.training_curve] for run in runs]
    if fifth := min(map(len, curves)) // 5:
        earlier = fmean(loss for curve in curves for loss in curve[-2 * fifth : -fifth])
        last = fmean(loss for curve in curves for loss in curve[-fifth:])
        if earlier - last > max(_STEEP_SHARE * earlier, _STEEP_NATS):
            yield f"the loss still fell by over {_STEEP_SHARE:.0%} in the last fifth of training"
