"""Plots of one model's measurements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longreach.evals.solver import Cell
from longreach.evals.statistics import Estimate
from longreach.plots import panels

if TYPE_CHECKING:
    from longreach.evals.perplexity import Perplexity


def plot_by_position(result: "Perplexity", trained_length: int | None, path: Path) -> None:
    with panels(path, format=path.suffix[1:]) as (axes,):
        middles = [sqrt(stretch.first * stretch.last) for stretch in result.by_position]
        bits = [result.in_bits_per_byte(stretch.loss) for stretch in result.by_position]
        draw_estimates(axes, middles, bits)
        if trained_length is not None and trained_length < result.by_position[-1].last:
            axes.axvline(trained_length, color="grey", linestyle="--", label="training length")
            axes.legend()
        axes.set_xscale("log", base=2)
        bound = ", upper bound" if result.upper_bound else ""
        axes.set(xlabel="position in the context", ylabel=f"bits per byte{bound} (95% interval)")


def plot_accuracy(cells: Sequence[Cell], title: str, path: Path) -> None:
    """A heat map if depths were chosen, and otherwise accuracy against length."""
    with panels(path, format=path.suffix[1:]) as (axes,):
        axes.set_title(title)
        if cells[0].depth is not None:
            draw_heat_map(axes, {(c.length, c.depth or 0.0): c.accuracy.mean for c in cells})
            return
        lengths = [cell.length for cell in cells]
        draw_estimates(axes, lengths, [cell.accuracy.scaled(100) for cell in cells])
        label_lengths(axes, lengths)
        axes.set(ylabel="accuracy, % (95% interval)", ylim=(-3, 103))


def plot_task_scores(tasks: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    """A bar for each of lm-eval's tasks, in a panel for each metric."""
    by_metric: dict[str, dict[str, Any]] = defaultdict(dict)
    for task, metrics in tasks.items():
        for metric, score in metrics.items():
            by_metric[metric][task] = score
    with panels(path, rows=len(by_metric), format=path.suffix[1:]) as column:
        for axes, (metric, scores) in zip(column, by_metric.items(), strict=True):
            means, errors = ([s[key] or 0 for s in scores.values()] for key in ("mean", "stderr"))
            axes.barh(list(scores), means, xerr=errors, capsize=2)
            axes.invert_yaxis()
            axes.set_xlabel(f"{metric} ± standard error")


def draw_estimates(
    axes: Any, places: Sequence[float], estimates: Sequence[Estimate], **style: Any
) -> Any:
    """A line through the means, with a bar for each interval that is known."""
    reach = [0 if e.interval is None else e.interval[1] - e.mean for e in estimates]
    means = [estimate.mean for estimate in estimates]
    return axes.errorbar(places, means, reach, **{"marker": "o", "ms": 4, "capsize": 2} | style)


def label_lengths(axes: Any, lengths: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("length in tokens")


def draw_heat_map(axes: Any, accuracy: dict[tuple[int, float], float]) -> None:
    """Accuracy by (length, depth), with the start of the context at the top."""
    lengths, depths = (sorted(set(values)) for values in zip(*accuracy, strict=True))
    grid = [[accuracy[length, depth] for length in lengths] for depth in depths]
    axes.imshow(grid, cmap="viridis", vmin=0, vmax=1, aspect="auto")
    for row, values in enumerate(grid):
        for column, value in enumerate(values):
            ink = "black" if value > 0.55 else "white"
            axes.text(column, row, f"{value:.0%}", ha="center", va="center", color=ink, size=9)
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    axes.set(xlabel="length in tokens", ylabel="depth of the fact")
    axes.grid(False)
