"""From runs to means, differences and verdicts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import inf
from typing import Any, Literal

from longreach.errors import LongreachError
from longreach.evals.compare.plan import Match
from longreach.evals.compare.runs import Run, mismatches, obstacles
from longreach.evals.solver import pooled
from longreach.evals.statistics import Estimate, ScalingLaw, difference, fit_scaling_law, holm, mean

LONG_CONTEXT = 32768

Verdict = Literal["differs", "within noise", "too few seeds", "not comparable"]


@dataclass(frozen=True)
class Metric:
    """People see a value multiplied by `scale`, to `places` decimals. None exceeds `most`."""

    name: str
    label: str
    unit: str
    higher_is_better: bool
    scale: int
    places: int
    most: float = inf

    def shown(self, value: float, sign: str = "") -> str:
        return f"{value * self.scale:{sign}z.{self.places}f}"

    def interval(self, score: Estimate) -> str:
        """Student's interval, less the part that no score can reach."""
        return self._within(score, 0, "")

    def gap_interval(self, gap: Estimate, sign: str = "") -> str:
        return self._within(gap, -self.most, sign)

    def _within(self, estimate: Estimate, least: float, sign: str) -> str:
        ends = (min(max(end, least), self.most) for end in estimate.interval or ())
        return " to ".join(self.shown(end, sign) for end in ends) or "unknown"

    def badness(self, score: Estimate | None) -> float:
        return inf if score is None else score.mean * (-1 if self.higher_is_better else 1)


BITS_PER_BYTE = Metric("bits_per_byte", "held-out bits per byte", "bits per byte", False, 1, 3)
ACCURACY = Metric("accuracy", "accuracy, %", "points", True, 100, 1, most=1)


@dataclass(frozen=True)
class Group:
    """The runs of one arm at one size, which differ only in their seeds."""

    arm: str
    size: str | None
    runs: Sequence[Run]

    @property
    def name(self) -> str:
        return self.arm if self.size is None else f"{self.arm} at {self.size}"

    @property
    def scored(self) -> list[Run]:
        """The runs that did not diverge."""
        return [run for run in self.runs if run.score is not None]

    @property
    def scores(self) -> dict[int, float]:
        return {run.config.seed: run.score for run in self.runs if run.score is not None}

    @property
    def score(self) -> Estimate | None:
        return mean(list(self.scores.values())) if self.scored else None

    @property
    def learning_rate(self) -> float:
        return self.runs[0].config.optimizer.learning_rate or 0.0

    @property
    def speed(self) -> Estimate | None:
        rates = [run.tokens_per_second for run in self.scored if run.tokens_per_second]
        return mean(rates) if rates else None

    @property
    def training_flops(self) -> int:
        return self.runs[0].tokens * self.runs[0].flops_per_token

    def accuracy_by(self, *axes: str) -> dict[Any, Estimate]:
        """Over seeds, for each value of the cells' `axes`."""
        found = defaultdict(list)
        for run in self.scored:
            cells = defaultdict(list)
            for cell in run.trial.cells:
                cells[tuple(getattr(cell, axis) for axis in axes)].append(cell)
            for place, same in cells.items():
                found[place].append(pooled(same).mean)
        return {place: mean(values) for place, values in found.items()}

    def as_json(self) -> dict[str, object]:
        run, spec = self.runs[0], self.runs[0].identity.spec
        return {
            "arm": self.arm,
            "size": self.size,
            "objective": spec.objective,
            "parameters": spec.parameter_count(),
            "tokens": run.tokens,
            "training_flops": self.training_flops,
            "learning_rate": self.learning_rate,
            "score": self.score and self.score.as_json(),
            "tokens_per_second": self.speed and self.speed.as_json(),
            "state_bytes": {str(n): spec.state_bytes(n) for n in (run.length, LONG_CONTEXT)},
            "cells": [
                {"length": length, "depth": depth} | accuracy.as_json()
                for (length, depth), accuracy in self.accuracy_by("length", "depth").items()
            ],
            "runs": [run.as_json() for run in self.runs],
        }


@dataclass(frozen=True)
class Search:
    """One arm at rising learning rates."""

    tried: Sequence[Group]
    metric: Metric

    @property
    def best(self) -> Group:
        """The rate with the best mean, among those that diverged least often."""
        return min(self.tried, key=lambda g: (-len(g.scored), self.metric.badness(g.score)))

    def as_json(self) -> dict[str, object]:
        best = self.best
        tried = [
            {
                "learning_rate": group.learning_rate,
                "score": group.score and group.score.as_json(),
                "scores": [run.score for run in group.runs],
            }
            for group in self.tried
        ]
        return {"arm": best.arm, "size": best.size, "best": best.learning_rate, "tried": tried}


@dataclass(frozen=True)
class Difference:
    """`gap` is the first's score minus the second's, and the first has the better mean."""

    first: Group
    second: Group
    gap: Estimate
    paired: bool
    adjusted_p: float | None
    metric: Metric

    @property
    def verdict(self) -> Verdict:
        if any(obstacles(self.first.runs[0], self.second.runs[0])):
            return "not comparable"
        if self.gap.interval is None:
            return "too few seeds"
        low, high = self.gap.interval
        return "within noise" if low <= 0 <= high else "differs"

    @property
    def sentence(self) -> str:
        first, second, metric = self.first.name, self.second.name, self.metric
        gap = self.gap.scaled(1 if metric.higher_is_better else -1)
        amount = f"{metric.shown(abs(gap.mean))} {metric.unit}"
        spread = f"95% interval {metric.gap_interval(gap)}"
        return {
            "differs": f"{first} is better than {second} by {amount} ({spread}).",
            "within noise": f"{first} and {second} are within noise: {amount} apart ({spread}).",
            "too few seeds": f"{first} and {second} are {amount} apart; one seed cannot tell "
            "whether that is noise.",
            "not comparable": f"{first} and {second} are not comparable: see the warnings.",
        }[self.verdict]

    def as_json(self) -> dict[str, object]:
        names = {"first": self.first.arm, "second": self.second.arm, "size": self.first.size}
        tests = {"paired": self.paired, "p": self.gap.p_value, "p_holm": self.adjusted_p}
        return names | self.gap.as_json() | tests | {"verdict": self.verdict, "text": self.sentence}


@dataclass(frozen=True)
class Comparison:
    title: str
    metric: Metric
    groups: Sequence[Group]
    searches: Sequence[Search] = ()
    match: Match = "parameters"

    @cached_property
    def rankings(self) -> dict[str | None, list[Group]]:
        """The groups of each size, best first."""
        ranked = sorted(self.groups, key=lambda group: self.metric.badness(group.score))
        return {g.size: [r for r in ranked if r.size == g.size] for g in self.groups}

    @cached_property
    def differences(self) -> list[Difference]:
        pairs = [
            (first, second, *difference(first.scores, second.scores))
            for ranking in self.rankings.values()
            for first, second in combinations([group for group in ranking if group.scored], 2)
        ]
        known = [gap.p_value for _, _, gap, _ in pairs if gap.p_value is not None]
        adjusted = iter(holm(known))
        return [
            Difference(*pair, None if pair[2].p_value is None else next(adjusted), self.metric)
            for pair in pairs
        ]

    @property
    def conclusions(self) -> list[str]:
        """The best arm of each size against each of the others."""
        return [d.sentence for d in self.differences if d.first is self.rankings[d.first.size][0]]

    @cached_property
    def laws(self) -> dict[str, ScalingLaw | str]:
        """For each arm trained on text at several sizes, its law or why it has none."""
        laws: dict[str, ScalingLaw | str] = {}
        if self.metric is BITS_PER_BYTE and len(self.rankings) > 1:
            for arm in dict.fromkeys(group.arm for group in self.groups):
                points = self.scaling_points(arm)
                try:
                    laws[arm] = fit_scaling_law([*points], [s.mean for s in points.values()])
                except LongreachError as error:
                    laws[arm] = str(error)
        return laws

    def scaling_points(self, arm: str) -> dict[int, Estimate]:
        return {g.training_flops: g.score for g in self.groups if g.arm == arm and g.score}

    @cached_property
    def warnings(self) -> list[str]:
        return list(self._warnings())

    def _warnings(self) -> Iterator[str]:
        affected = defaultdict(list)
        for ranking in self.rankings.values():
            for first, second in combinations(ranking, 2):
                runs = first.runs[0], second.runs[0]
                for reason in (*obstacles(*runs), *mismatches(*runs, self.match)):
                    affected[reason].append(f"{first.name} against {second.name}")
        for reason, pairs in affected.items():
            more = f"; and {len(pairs) - 3} more pairs" if len(pairs) > 3 else ""
            yield f"{reason} ({'; '.join(pairs[:3])}{more})."
        for group in self.groups:
            if lost := len(group.runs) - len(group.scored):
                yield (
                    f"{lost} of the {len(group.runs)} runs of {group.name} diverged. They are left "
                    "out of its figures, which flatters it."
                )
        edges = [
            s.best.name
            for s in self.searches
            if len(s.tried) > 1 and any(s.best is end for end in (s.tried[0], s.tried[-1]))
        ]
        if edges:
            yield (
                f"The best learning rate is at an end of those tried for {', '.join(edges)}, so a "
                "better one may lie beyond."
            )

    def as_json(self) -> dict[str, object]:
        return {
            "format": "longreach-comparison",
            "version": 1,
            "title": self.title,
            "metric": self.metric.name,
            "higher_is_better": self.metric.higher_is_better,
            "match": self.match,
            "conclusions": self.conclusions,
            "warnings": self.warnings,
            "arms": [group.as_json() for group in self.groups],
            "differences": [pair.as_json() for pair in self.differences],
            "searches": [search.as_json() for search in self.searches],
            "scaling": {
                arm: {"unfitted": law} if isinstance(law, str) else law.as_json()
                for arm, law in self.laws.items()
            },
        }
