"""The loss plot of a run."""

import numpy as np

from longreach.plots import COLORS, panels
from longreach.train.folder import RunFolder
from longreach.train.metrics import read_metrics

_MOST_POINTS = 100


def plot_loss(run: RunFolder, title: str) -> None:
    """Write the run's loss.png: the loss of each step, its local mean, and the held-out loss."""
    points, held_out = [], []
    for line in read_metrics(run.metrics):
        points.append((line["tokens"], line["loss"]))
        if "held_out" in line:
            held_out.append((line["tokens"], line["held_out"]["loss"]))
    steps = np.array(points)
    means = np.array(
        [part.mean(0) for part in np.array_split(steps, min(len(steps), _MOST_POINTS))]
    )
    with panels(run.plot) as (axes,):
        axes.plot(*steps.T, color=COLORS[0], alpha=0.25, linewidth=0.6)
        axes.plot(*means.T, color=COLORS[0], label="training")
        if held_out:
            axes.plot(*np.array(held_out).T, "o--", color=COLORS[1], label="held out")
        axes.xaxis.set_major_formatter(lambda tokens, _: _short(tokens))
        axes.set(title=title, xlabel="tokens", ylabel="loss (nats per token)")
        axes.legend()


def _short(count: float) -> str:
    for unit, name in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= unit:
            return f"{count / unit:g}{name}"
    return f"{count:g}"
