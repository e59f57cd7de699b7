"""What a comparison reads from a run's folder, and why two runs' scores may not mean the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

from longreach.data.stored import read_record
from longreach.errors import LongreachError
from longreach.evals.compare.plan import Match
from longreach.evals.solver import Cell, pooled
from longreach.objectives import training_flops
from longreach.spec.schema import Record
from longreach.train import Result, TrainConfig
from longreach.train.run import RunFolder, RunIdentity, read_metrics
from longreach.train.validation import HeldOut

TRIAL = "trial.json"
_CURVE_POINTS = 100
# Presets meet a size within 3%, so two of them may be this far apart.
_SIZE_TOLERANCE = 1.03 / 0.97

Curve = list[tuple[int, float]]
"""Values against the tokens trained on."""


class Trial(Record):
    """How a run of a comparison ended. Once this is in its folder, nothing is left to do."""

    format: Literal["longreach-trial"] = "longreach-trial"
    version: Literal[1] = 1
    diverged: bool = False
    task: dict[str, Any] | None = None
    cells: tuple[Cell, ...] = ()
    jobs: int = 1
    device: str | None = None


@dataclass(frozen=True)
class Run:
    """`score` is accuracy on a task, or held-out bits per byte. A run that diverged has none.

    `held_out_curve` ends with the score, which may be of a larger sample than the points before.
    """

    folder: Path
    config: TrainConfig
    identity: RunIdentity
    trial: Trial
    score: float | None
    seconds: float
    tokens_per_second: float | None
    training_curve: Curve
    held_out_curve: Curve
    held_out: HeldOut | None
    curve_has_one_sample: bool

    @property
    def length(self) -> int:
        return self.config.budget.length

    @property
    def tokens(self) -> int:
        return self.config.budget.tokens

    @property
    def flops_per_token(self) -> int:
        return training_flops(self.identity.spec, self.length, self.config.diffusion.form)

    @property
    def sample(self) -> object:
        """Equal for runs that were scored on the same rows of their held-out text."""
        return self.held_out and (self.held_out.tokens, self.held_out.bytes)

    def as_json(self) -> dict[str, object]:
        return {
            "folder": str(self.folder),
            "seed": self.config.seed,
            "score": self.score,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens_per_second,
            "training_loss": self.training_curve,
            "held_out_bits_per_byte": self.held_out_curve,
            "cells": [cell.as_json() for cell in self.trial.cells],
        }


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    trial = read_record(Trial, path / TRIAL) if (path / TRIAL).exists() else Trial()
    lines = list(read_metrics(folder.metrics)) if folder.metrics.exists() else []
    window = max(1, len(lines) // _CURVE_POINTS)
    stretches = [lines[start : start + window] for start in range(0, len(lines), window)]
    tests = {
        line["tokens"]: HeldOut.parse(line["held_out"]) for line in lines if "held_out" in line
    }
    return Run(
        folder=path,
        config=folder.read_config(),
        identity=folder.read_identity(),
        trial=trial,
        score=None if trial.diverged else _score(folder, trial),
        seconds=lines[-1]["seconds"] if lines else 0.0,
        # The median leaves out the first steps, which compile.
        tokens_per_second=median(line["tokens_per_second"] for line in lines) if lines else None,
        training_curve=[(s[-1]["tokens"], fmean(line["loss"] for line in s)) for s in stretches],
        held_out_curve=[(tokens, test.bits_per_byte) for tokens, test in tests.items()],
        held_out=None if trial.diverged else next(reversed(tests.values()), None),
        curve_has_one_sample=len({test.sample for test in tests.values()}) < 2,
    )


def _score(folder: RunFolder, trial: Trial) -> float:
    if trial.cells:
        return pooled(trial.cells).mean
    if not folder.result.exists():
        raise LongreachError(f"{folder.path} has not finished; continue it with train --resume")
    held_out = read_record(Result, folder.result).held_out
    if held_out is None:
        raise LongreachError(f"{folder.path} held out no text, so it has no figure to compare")
    return held_out.bits_per_byte


def obstacles(first: Run, second: Run) -> Iterator[str]:
    """Differences between two runs that rule out a verdict."""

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
