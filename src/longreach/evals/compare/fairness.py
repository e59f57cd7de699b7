"""Why the scores of two runs may not mean the same thing."""

from collections.abc import Iterator

from longreach.evals.compare.plan import Match
from longreach.evals.compare.runs import Run

# Presets meet a size within 3%, so two of them may be this far apart.
_SIZE_TOLERANCE = 1.03 / 0.97


def obstacles(first: Run, second: Run) -> Iterator[str]:
    """Differences that rule out a verdict."""

    def text(run: Run) -> object:
        identity = run.identity
        split = identity.validation_fingerprint or run.config.data.held_out
        return identity.data_fingerprint, split, run.trial.task

    if first.identity.tokenizer_fingerprint != second.identity.tokenizer_fingerprint:
        yield (
            "The tokenizers differ: equal tokens are unequal amounts of text, the held-out parts "
            "can differ, and losses per token are on different scales"
        )
    elif text(first) != text(second):
        yield "The data differ, so the scores are of different tests"
    if first.tokens != second.tokens:
        yield "The budgets differ: the runs were trained on different numbers of tokens"
    if first.trial.task is None and first.identity.spec.objective != second.identity.spec.objective:
        yield (
            "The objectives differ: diffusion's loss is an upper bound, and next-token loss exact"
        )


def mismatches(first: Run, second: Run, match: Match) -> Iterator[str]:
    """Differences that a reader should know of, and that may be the very thing compared."""
    if match == "flops":
        what, sizes = "operations a token", [run.flops_per_token for run in (first, second)]
    else:
        what, sizes = "parameters", [run.identity.spec.parameter_count() for run in (first, second)]
    if max(sizes) > _SIZE_TOLERANCE * min(sizes):
        yield f"The models are not matched in {what}"
    if first.length != second.length:
        yield "The context lengths differ, in training and in the test"
    if first.config.validation.final_tokens != second.config.validation.final_tokens:
        yield "The runs may have been scored on different amounts of the held-out text"
