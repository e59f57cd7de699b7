"""Writes a comparison for programs and for people. The page needs no other file and no script."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from longreach import __version__
from longreach.data.stored import write_atomically
from longreach.evals.compare.results import ACCURACY, LONG_CONTEXT, Comparison, Group
from longreach.evals.compare.runs import Curve
from longreach.evals.figures import draw_estimates, draw_heat_map, label_lengths
from longreach.plots import COLORS, panels

RESULTS, REPORT, PLOTS = OUTPUTS = "results.json", "report.html", "plots"
_DASHES = ("-", "--", ":", "-.")
_LONGEST_LABEL = 32

Panel = Callable[[Any], None]


def write_report(comparison: Comparison, out: Path) -> None:
    write_atomically(out / RESULTS, json.dumps(comparison.as_json(), allow_nan=False) + "\n")
    drawn, seen = charts(comparison), Counter[str]()
    (out / PLOTS).mkdir(exist_ok=True)
    for chart in drawn:
        seen[chart.section] += 1
        (out / PLOTS / f"{chart.section}-{seen[chart.section]}.png").write_bytes(chart.png)

    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda data: b64encode(data).decode()
    templates.filters["whole"] = lambda value: f"{value:,.0f}"
    tried = [group for search in comparison.searches for group in search.tried]
    page = templates.get_template("report.html").render(
        comparison=comparison,
        metric=comparison.metric,
        charts=drawn,
        runs=[run for group in (*comparison.groups, *tried) for run in group.runs],
        long_context=LONG_CONTEXT,
        version=__version__,
    )
    write_atomically(out / REPORT, page)


@dataclass(frozen=True)
class Chart:
    """`section` is the part of the report that shows it."""

    section: str
    caption: str
    png: bytes


def charts(comparison: Comparison) -> list[Chart]:
    return list(_Painter(comparison).charts())


class _Painter:
    """An arm has one colour in all of a comparison's plots."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._metric = comparison, comparison.metric
        self._arms = list(dict.fromkeys(group.arm for group in comparison.groups))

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
        curves = {"training_curve": "training loss, nats a token"}
        if self._metric is not ACCURACY:
            curves["held_out_curve"] = self._metric.label
        caption = f"Lines are means, and bands span the seeds.{where}"
        yield self._chart(
            "curves", caption, [partial(self._curves, groups, *c) for c in curves.items()]
        )
        if len(groups[0].accuracy_by("length")) > 1:
            caption = f"Means over seeds, with 95% intervals.{where}"
            yield self._chart("task", caption, [partial(self._by_length, groups)])
        if len(groups[0].accuracy_by("depth")) > 1:
            caption = f"Mean accuracy over seeds. Depth 0% is farthest from the question.{where}"
            yield self._chart(
                "task", caption, [partial(_by_depth, g) for g in groups], legend=False
            )
        if self._comparison.searches:
            caption = (
                f"Lines are means, crosses are seeds, and a ring marks the chosen rate.{where}"
            )
            yield self._chart("search", caption, [partial(self._search, groups[0].size)])

    def _chart(
        self, section: str, caption: str, parts: Sequence[Panel], legend: bool = True
    ) -> Chart:
        image, columns = BytesIO(), min(len(parts), 3)
        with panels(image, columns, -(-len(parts) // columns)) as grid:
            for draw, axes in zip(parts, grid, strict=False):
                draw(axes)
            for unused in grid[len(parts) :]:
                unused.remove()
            if legend:
                lines = [Line2D([], [], **self._style(arm)) for arm in self._arms]
                names = [_short(arm) for arm in self._arms]
                figure = grid[0].figure
                figure.set_figwidth(figure.get_figwidth() + 0.07 * max(map(len, names)))
                figure.legend(lines, names, loc="outside right upper", fontsize=9)
        return Chart(section, caption, image.getvalue())

    def _style(self, arm: str) -> dict[str, Any]:
        lap, index = divmod(self._arms.index(arm), len(COLORS))
        return {"color": COLORS[index], "linestyle": _DASHES[lap % len(_DASHES)]}

    def _scores(self, groups: Sequence[Group], axes: Any) -> None:
        scale = self._metric.scale
        for row, group in enumerate(groups):
            color, values = self._style(group.arm)["color"], np.array([*group.scores.values()])
            axes.plot(values * scale, [row + 0.22] * len(values), "x", color=color, ms=4)
            axes.plot(values.mean() * scale, row, "o", color=color)
            if group.score and (ends := group.score.interval):
                axes.plot([end * scale for end in ends], [row, row], "|-", color=color)
        axes.set_yticks(range(len(groups)), [_short(group.arm) for group in groups])
        axes.set(xlabel=self._metric.label, ylim=(len(groups) - 0.4, -0.6))
        if self._metric is ACCURACY:
            axes.set_xlim(-3, 103)

    def _curves(self, groups: Sequence[Group], curve: str, label: str, axes: Any) -> None:
        settled: list[float] = []
        for group in groups:
            tokens, values = _aligned([getattr(run, curve) for run in group.scored])
            style = self._style(group.arm)
            axes.plot(tokens, values.mean(0), marker="." if len(tokens) < 20 else "", **style)
            axes.fill_between(
                tokens, values.min(0), values.max(0), color=style["color"], alpha=0.2, lw=0
            )
            settled += values[:, len(tokens) // 10 :].flatten().tolist()
        # The first steps would flatten the rest.
        if settled and (margin := 0.06 * (max(settled) - min(settled))):
            axes.set_ylim(min(settled) - margin, max(settled) + margin)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(xlabel="tokens trained on", ylabel=label)

    def _by_length(self, groups: Sequence[Group], axes: Any) -> None:
        for group in groups:
            accuracy = group.accuracy_by("length")
            lengths, percents = [n for (n,) in accuracy], [a.scaled(100) for a in accuracy.values()]
            draw_estimates(axes, lengths, percents, **self._style(group.arm))
            label_lengths(axes, lengths)
        axes.set(ylabel=self._metric.label, ylim=(-3, 103))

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
                axes.plot(best, means[best], "o", color=style["color"], mfc="none", ms=9)
        rates = [group.learning_rate for group in searches[0].tried]
        axes.set(xscale="log", xlabel="learning rate", ylabel=self._metric.label)
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.set_xticks([], minor=True)

    def _scaling(self, axes: Any) -> None:
        for arm, law in self._comparison.laws.items():
            points, style = self._comparison.scaling_points(arm), self._style(arm)
            flops = [float(count) for count in points]
            draw_estimates(axes, flops, [*points.values()], **style | {"linestyle": ""})
            if not isinstance(law, str):
                span = np.geomspace(min(flops), max(flops))
                axes.plot(span, law.scale.mean * span**-law.exponent.mean + law.floor.mean, **style)
        axes.set(xscale="log", xlabel="training operations", ylabel=self._metric.label)


def _by_depth(group: Group, axes: Any) -> None:
    draw_heat_map(axes, {at: e.mean for at, e in group.accuracy_by("length", "depth").items()})
    axes.set_title(_short(group.arm))


def _aligned(curves: Sequence[Curve]) -> tuple[list[int], np.ndarray]:
    """The token counts that all the curves have, and their values there: (curves, counts)."""
    tables = [dict(curve) for curve in curves]
    tokens = sorted(set(tables[0]).intersection(*tables))
    return tokens, np.array([[table[count] for count in tokens] for table in tables])


def _short(name: str) -> str:
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}"
