"""From runs to means, differences and verdicts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import inf
from typing import Any, Literal

from longreach.errors import LongreachError
from longreach.evals.compare import caveats
from longreach.evals.compare.plan import Match, Plan
from longreach.evals.compare.provenance import setup, shape
from longreach.evals.compare.runs import Run, mismatches, obstacles
from longreach.evals.solver import pooled
from longreach.evals.statistics import Estimate, ScalingLaw, difference, fit_scaling_law, holm, mean

LONG_CONTEXT = 32768
_LONE_RATE_STEP = 3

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
    def upper_bound(self) -> bool:
        return any(run.held_out and run.held_out.upper_bound for run in self.runs)

    @cached_property
    def unconverged(self) -> list[str]:
        return list(caveats.unconverged(self.scored))

    @property
    def training_flops(self) -> int:
        return self.runs[0].tokens * self.runs[0].flops_per_token

    def accuracy_by(self, *axes: str) -> dict[Any, Estimate]:
        """Over seeds, for each value of the cells' `axes`."""
        return {place: mean([*seeds.values()]) for place, seeds in self.scores_by(*axes).items()}

    def scores_by(self, *axes: str) -> dict[Any, dict[int, float]]:
        found: dict[Any, dict[int, float]] = defaultdict(dict)
        for run in self.scored:
            cells = defaultdict(list)
            for cell in run.trial.cells:
                cells[tuple(getattr(cell, axis) for axis in axes)].append(cell)
            for place, same in cells.items():
                found[place][run.config.seed] = pooled(same).mean
        return dict(found)

    def as_json(self) -> dict[str, object]:
        run, spec = self.runs[0], self.runs[0].identity.spec
        return {
            "arm": self.arm,
            "size": self.size,
            "objective": spec.objective,
            "parameters": spec.parameter_count(),
            "shape": shape(run),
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
        return min(self.tried, key=self._rank)

    @property
    def next_rate(self) -> float | None:
        """One step past the best rate, if that is at an end and ahead of all the others."""
        best, rates = self.best, [group.learning_rate for group in self.tried]
        if best.scored and any(
            self._rank(g) == self._rank(best) for g in self.tried if g is not best
        ):
            return None
        if len(rates) == 1:
            beyond = rates[0] / _LONE_RATE_STEP
        elif best is self.tried[0]:
            beyond = rates[0] ** 2 / rates[1]
        elif best is self.tried[-1]:
            beyond = rates[-1] ** 2 / rates[-2]
        else:
            return None
        rounded = float(f"{beyond:.2g}")
        return beyond if rates[0] <= rounded <= rates[-1] else rounded

    def _rank(self, group: Group) -> tuple[int, float]:
        return -len(group.scored), self.metric.badness(group.score)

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
    caveats: Sequence[str]

    @property
    def verdict(self) -> Verdict:
        if any(obstacles(self.first.runs[0], self.second.runs[0])):
            return "not comparable"
        if self.gap.interval is None:
            return "too few seeds"
        low, high = self.gap.interval
        return "within noise" if low <= 0 <= high else "differs"

    @property
    def by_length(self) -> dict[int, Estimate]:
        """The gap at each length of a task's test."""
        first, second = self.first.scores_by("length"), self.second.scores_by("length")
        return {at[0]: difference(first[at], second[at])[0] for at in first if at in second}

    @property
    def sentence(self) -> str:
        first, second, metric = self.first.name, self.second.name, self.metric
        gap = self.gap.scaled(1 if metric.higher_is_better else -1)
        amount = f"{metric.shown(abs(gap.mean))} {metric.unit}"
        spread = f"95% interval {metric.gap_interval(gap)}"
        caveats = f" Caveats: {'; '.join(self.caveats)}." if self.caveats else ""
        return {
            "differs": f"{first} is better than {second} by {amount} ({spread}).",
            "within noise": f"{first} and {second} are within noise: {amount} apart ({spread}).",
            "too few seeds": f"{first} and {second} are {amount} apart; one seed cannot tell "
            "whether that is noise.",
            "not comparable": f"{first} and {second} are not comparable: see the warnings.",
        }[self.verdict] + caveats

    def as_json(self) -> dict[str, object]:
        names = {"first": self.first.arm, "second": self.second.arm, "size": self.first.size}
        tests = {"paired": self.paired, "p": self.gap.p_value, "p_holm": self.adjusted_p}
        verdict = {"verdict": self.verdict, "caveats": self.caveats, "text": self.sentence}
        lengths = [{"length": length} | gap.as_json() for length, gap in self.by_length.items()]
        return names | self.gap.as_json() | tests | verdict | {"by_length": lengths}


@dataclass(frozen=True)
class Comparison:
    """`command` measures it again. Runs that were trained one by one have no `plan`."""

    title: str
    metric: Metric
    groups: Sequence[Group]
    searches: Sequence[Search] = ()
    plan: Plan | None = None
    command: str = ""

    def __repr__(self) -> str:
        return f"Comparison({self.title!r}, arms={[group.name for group in self.ranked]})"

    @property
    def match(self) -> Match:
        return self.plan.match if self.plan else "parameters"

    @cached_property
    def labels(self) -> dict[str, str]:
        """The arms' names for a paper, in which a file goes by its architecture's name."""
        names = {
            g.arm: g.runs[0].identity.spec.name if g.arm == g.runs[0].config.arch else g.arm
            for g in self.groups
        }
        return names if len(set(names.values())) == len(names) else {arm: arm for arm in names}

    @cached_property
    def rankings(self) -> dict[str | None, list[Group]]:
        """The groups of each size, best first."""
        ranked = sorted(self.groups, key=lambda group: self.metric.badness(group.score))
        return {g.size: [r for r in ranked if r.size == g.size] for g in self.groups}

    @property
    def ranked(self) -> list[Group]:
        return [group for ranking in self.rankings.values() for group in ranking]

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
            Difference(
                *pair,
                None if pair[2].p_value is None else next(adjusted),
                self.metric,
                self.caveats(*pair[:2]),
            )
            for pair in pairs
        ]

    def caveats(self, *groups: Group) -> list[str]:
        """What weakens any statement about these arms. The warnings say more."""
        names = {group.name for group in groups}
        applies = {
            caveats.UNSEARCHED: self._unsearched,
            caveats.AT_EDGE: not names.isdisjoint(self._at_edge),
            caveats.UNCONVERGED: any(group.unconverged for group in groups),
            caveats.OTHER_SAMPLES: _samples_differ(groups),
            caveats.DIVERGED: any(len(group.scored) < len(group.runs) for group in groups),
        }
        return [caveat for caveat, holds in applies.items() if holds]

    @property
    def _unsearched(self) -> bool:
        """Arms that are one model at several rates are a search themselves."""
        models = {group.runs[0].identity.spec for group in self.groups}
        rates = {group.learning_rate for group in self.groups}
        return not self.searches and not (len(models) == 1 and len(rates) == len(self.groups) > 1)

    @cached_property
    def _at_edge(self) -> list[str]:
        return [search.best.name for search in self.searches if search.next_rate is not None]

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for each arm and size, best first. Accuracies go from 0 to 1."""
        rows, name = [], self.metric.name
        for group in self.ranked:
            run, score, by_length = group.runs[0], group.score, group.accuracy_by("length")
            low, high = (score and score.interval) or (None, None)
            row = {
                "arm": group.arm,
                "size": group.size,
                name: score and score.mean,
                "stderr": score and score.stderr,
                "low": low,
                "high": high,
                "upper_bound": group.upper_bound,
                "seeds": len(group.scored),
                "parameters": run.identity.spec.parameter_count(),
                "tokens": run.tokens,
                "training_flops": group.training_flops,
                "learning_rate": group.learning_rate,
                "tokens_per_second": group.speed and group.speed.mean,
                "caveats": "; ".join(self.caveats(group)),
            }
            rows.append(row | {f"{name}@{n}": part.mean for (n,), part in by_length.items()})
        return rows

    @cached_property
    def setups(self) -> list[dict[str, Any]]:
        """Each distinct way in which arms were trained and tested, with those `arms`."""
        found: dict[str, dict[str, Any]] = {}
        for group in self.groups:
            named = self.plan.config(group.arm).tokenizer if self.plan else None
            own = setup(group.scored or group.runs, named)
            found.setdefault(repr(own), {"arms": []} | own)["arms"].append(group.name)
        return list(found.values())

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

    def law_caveats(self, arm: str) -> list[str]:
        return self.caveats(*(group for group in self.groups if group.arm == arm))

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
        if self._unsearched:
            yield (
                "Learning rates were not searched, so an arm may lead only because its rate suits "
                "it. --learning-rates searches them."
            )
        if self._at_edge:
            yield (
                f"The best learning rate is at an end of those tried for {_listed(self._at_edge)}, "
                "so a better one may lie beyond. A larger --widen searches on."
            )
        signs = defaultdict(list)
        for group in (group for group in self.groups if group.unconverged):
            signs[", and ".join(group.unconverged)].append(group.name)
        for sign, names in signs.items():
            yield (
                f"Training is far from convergence for {_listed(names)}: {sign}. More steps may "
                "change the order."
            )
        if _samples_differ(self.groups):
            yield (
                "The scores are of different samples of held-out text, which adds noise that the "
                "intervals omit. Equal validation.final_tokens and batch.length give one sample."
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
            "command": self.command,
            "plan": self.plan and self.plan.model_dump(mode="json"),
            "setups": self.setups,
            "arms": [group.as_json() for group in self.groups],
            "differences": [pair.as_json() for pair in self.differences],
            "searches": [search.as_json() for search in self.searches],
            "scaling": {
                arm: {"unfitted": law}
                if isinstance(law, str)
                else law.as_json() | {"caveats": self.law_caveats(arm)}
                for arm, law in self.laws.items()
            },
        }


def _samples_differ(groups: Sequence[Group]) -> bool:
    return len({run.sample for group in groups for run in group.scored}) > 1


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
