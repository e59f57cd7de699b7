"""Writes a comparison for programs and for people. The page needs no other file and no script."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from longreach import __version__
from longreach.data.stored import write_atomically, write_page
from longreach.evals.compare.provenance import shape
from longreach.evals.compare.results import ACCURACY, LONG_CONTEXT, Comparison, Group
from longreach.evals.compare.runs import Curve
from longreach.evals.compare.tables import as_csv, as_latex
from longreach.evals.figures import draw_estimates, draw_heat_map, label_lengths
from longreach.plots import panels, series_style

OUTPUTS = "results.json", "results.csv", "results.tex", "report.html", "plots"
RESULTS, CSV, LATEX, REPORT, PLOTS = OUTPUTS
_LONGEST_LABEL = 32
_MARKERS_A_LINE = 6
# What curves are drawn against, and how much of that a token takes.
_COSTS: dict[str, Callable[[Group], float]] = {
    "tokens trained on": lambda group: 1,
    "training FLOPs": lambda group: group.runs[0].flops_per_token,
    "seconds of training": lambda group: 1 / group.speed.mean if group.speed else nan,
}
_FILTERS: dict[str, Callable[..., Any]] = {
    "base64": lambda data: b64encode(data).decode(),
    "whole": lambda value: f"{value:,.0f}",
    "shape": shape,
    "yaml": partial(yaml.safe_dump, sort_keys=False, default_flow_style=None),
}

Panel = Callable[[Any], None]


def write_report(comparison: Comparison, out: Path) -> None:
    write_atomically(out / RESULTS, json.dumps(comparison.as_json(), allow_nan=False) + "\n")
    write_atomically(out / CSV, as_csv(comparison))
    write_atomically(out / LATEX, as_latex(comparison))
    (out / PLOTS).mkdir(exist_ok=True)
    tried = [group for search in comparison.searches for group in search.tried]
    write_page(
        out / REPORT,
        __package__,
        _FILTERS,
        comparison=comparison,
        metric=comparison.metric,
        charts=charts(comparison, out / PLOTS),
        runs=[run for group in (*comparison.groups, *tried) for run in group.runs],
        rates=sorted({group.learning_rate for group in tried}),
        long_context=LONG_CONTEXT,
        version=__version__,
    )


@dataclass(frozen=True)
class Chart:
    """`section` is the part of the report that shows it."""

    section: str
    caption: str
    png: bytes


def charts(comparison: Comparison, folder: Path) -> list[Chart]:
    """Each is also written to `folder`, as PNG and as PDF."""
    return list(_Painter(comparison, folder).charts())


class _Painter:
    """An arm has one style in all of a comparison's plots."""

    def __init__(self, comparison: Comparison, folder: Path) -> None:
        self._comparison, self._metric = comparison, comparison.metric
        self._arms = list(comparison.labels)
        self._folder, self._drawn = folder, Counter[str]()
        # A figure travels without the table, so it says itself which scores are only bounds.
        bounded = {group.arm for group in comparison.groups if group.upper_bound}
        marked = bounded if len(bounded) < len(self._arms) else set()
        self._axis = self._metric.label + ", upper bound" * bool(bounded - marked)
        self._names = {
            arm: _short(label) + " (upper bound)" * (arm in marked)
            for arm, label in comparison.labels.items()
        }

    def charts(self) -> Iterator[Chart]:
        comparison = self._comparison
        for size, ranking in comparison.rankings.items():
            if groups := [group for group in ranking if group.scored]:
                yield from self._of_one_size(groups, "" if size is None else f" Size {size}.")
        if comparison.laws:
            caption = "Means with 95% intervals, and the fitted laws."
            yield self._chart("scaling", caption, [self._scaling])

    def _of_one_size(self, groups: Sequence[Group], where: str) -> Iterator[Chart]:
        caption = f"Means with 95% intervals. Each cross is one seed.{where}"
        yield self._chart("scores", caption, [partial(self._scores, groups)], legend=False)
        tokens, flops, seconds = _COSTS
        curves = [False] if self._metric is ACCURACY else [False, True]
        caption = f"Lines are means, and bands span the seeds.{where}"
        yield self._chart(
            "curves", caption, [partial(self._curves, groups, c, tokens) for c in curves]
        )
        last = partial(self._curves, groups, curves[-1])
        yield self._chart("flops", f"The same against arithmetic.{where}", [partial(last, flops)])
        caption = f"The same against time, at each arm's median speed.{where}"
        yield self._chart("seconds", caption, [partial(last, seconds)])
        if len(groups[0].accuracy_by("length")) > 1:
            caption = f"Means over seeds, with 95% intervals.{where}"
            yield self._chart("task", caption, [partial(self._by_length, groups)])
        if len(groups[0].accuracy_by("depth")) > 1:
            caption = f"Mean accuracy over seeds. Depth 0% is farthest from the question.{where}"
            yield self._chart(
                "task", caption, [partial(self._by_depth, g) for g in groups], legend=False
            )
        if self._comparison.searches:
            caption = (
                f"Lines are means, crosses are seeds, and a ring marks the chosen rate.{where}"
            )
            yield self._chart("search", caption, [partial(self._search, groups[0].size)])

    def _chart(
        self, section: str, caption: str, parts: Sequence[Panel], legend: bool = True
    ) -> Chart:
        self._drawn[section] += 1
        image, columns = self._folder / f"{section}-{self._drawn[section]}.png", min(len(parts), 3)
        with panels(
            image, columns, -(-len(parts) // columns), pdf=image.with_suffix(".pdf")
        ) as grid:
            for draw, axes in zip(parts, grid, strict=False):
                draw(axes)
            for unused in grid[len(parts) :]:
                unused.remove()
            if legend:
                lines = [Line2D([], [], **self._style(arm)) for arm in self._arms]
                names = list(self._names.values())
                figure = grid[0].figure
                figure.set_figwidth(figure.get_figwidth() + 0.07 * max(map(len, names)))
                figure.legend(lines, names, loc="outside right upper", fontsize=9, handlelength=3.5)
        return Chart(section, caption, image.read_bytes())

    def _style(self, arm: str) -> dict[str, Any]:
        return series_style(self._arms.index(arm)) | {"ms": 5}

    def _scores(self, groups: Sequence[Group], axes: Any) -> None:
        scale = self._metric.scale
        for row, group in enumerate(groups):
            color, values = self._style(group.arm)["color"], np.array([*group.scores.values()])
            axes.plot(values * scale, [row + 0.22] * len(values), "x", color=color, ms=4)
            axes.plot(values.mean() * scale, row, "o", color=color)
            if group.score and (ends := group.score.interval):
                axes.plot([end * scale for end in ends], [row, row], "|-", color=color)
        axes.set_yticks(range(len(groups)), [self._names[group.arm] for group in groups])
        axes.set(xlabel=self._axis, ylim=(len(groups) - 0.4, -0.6))
        if self._metric is ACCURACY:
            axes.set_xlim(-3, 103)

    def _curves(self, groups: Sequence[Group], held_out: bool, cost: str, axes: Any) -> None:
        settled: list[float] = []
        for group in groups:
            runs, style = group.scored, self._style(group.arm)
            tokens, values = _aligned(
                [r.held_out_curve if held_out else r.training_curve for r in runs]
            )
            places = np.array(tokens, float) * _COSTS[cost](group)
            settled += values[:, len(tokens) // 10 :].flatten().tolist()
            if held_out and not all(run.curve_has_one_sample for run in runs):
                axes.plot(places[-1:], values.mean(0)[-1:], mfc="none", **style)
                places, values = places[:-1], values[:, :-1]
                lone = Line2D([], [], color="grey", marker="o", mfc="none", ms=5, linestyle="")
                axes.legend([lone], ["final score, on another sample"], fontsize=8, frameon=True)
            every = max(1, len(places) // _MARKERS_A_LINE)
            # Each arm's markers are offset, so that lines which coincide both show.
            marked = self._arms.index(group.arm) * every // len(self._arms), every
            axes.plot(places, values.mean(0), markevery=marked, **style)
            band = values.min(0), values.max(0)
            axes.fill_between(places, *band, color=style["color"], alpha=0.15, lw=0)
        # The first steps would flatten the rest.
        if settled and (margin := 0.06 * (max(settled) - min(settled))):
            axes.set_ylim(min(settled) - margin, max(settled) + margin)
        if "seconds" not in cost:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(xlabel=cost, ylabel=self._axis if held_out else "training loss, nats a token")

    def _by_length(self, groups: Sequence[Group], axes: Any) -> None:
        for group in groups:
            accuracy = group.accuracy_by("length")
            lengths, percents = [n for (n,) in accuracy], [a.scaled(100) for a in accuracy.values()]
            draw_estimates(axes, lengths, percents, **self._style(group.arm))
            label_lengths(axes, lengths)
        axes.set(ylabel=self._axis, ylim=(-3, 103))

    def _by_depth(self, group: Group, axes: Any) -> None:
        draw_heat_map(axes, {at: e.mean for at, e in group.accuracy_by("length", "depth").items()})
        axes.set_title(self._names[group.arm])

    def _search(self, size: str | None, axes: Any) -> None:
        scale, searches = self._metric.scale, self._comparison.searches
        for search in (search for search in searches if search.best.size == size):
            style = self._style(search.best.arm)
            means = {g.learning_rate: g.score.mean * scale for g in search.tried if g.score}
            axes.plot(list(means), list(means.values()), **style)
            for group in search.tried:
                seeds = [score * scale for score in group.scores.values()]
                axes.plot(
                    [group.learning_rate] * len(seeds), seeds, "x", color=style["color"], ms=3
                )
            if (best := search.best.learning_rate) in means:
                axes.plot(best, means[best], "o", color=style["color"], mfc="none", ms=11)
        rates = sorted({group.learning_rate for search in searches for group in search.tried})
        axes.set(xscale="log", xlabel="learning rate", ylabel=self._axis)
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates], rotation=45 * (len(rates) > 6))
        axes.set_xticks([], minor=True)

    def _scaling(self, axes: Any) -> None:
        for arm, law in self._comparison.laws.items():
            points, style = self._comparison.scaling_points(arm), self._style(arm)
            flops = [float(count) for count in points]
            draw_estimates(axes, flops, [*points.values()], **style | {"linestyle": ""})
            if not isinstance(law, str):
                span = np.geomspace(min(flops), max(flops))
                fitted = law.scale.mean * span**-law.exponent.mean + law.floor.mean
                axes.plot(span, fitted, **style | {"marker": ""})
        axes.set(xscale="log", xlabel="training FLOPs", ylabel=self._axis)


def _aligned(curves: Sequence[Curve]) -> tuple[list[int], np.ndarray]:
    """The token counts that all the curves have, and their values there: (curves, counts)."""
    tables = [dict(curve) for curve in curves]
    tokens = sorted(set(tables[0]).intersection(*tables))
    return tokens, np.array([[table[count] for count in tokens] for table in tables])


def _short(name: str) -> str:
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}"
