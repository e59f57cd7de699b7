"""Plot runs' held-out loss against training time: python plot_held_out.py OUT.png RUN RUN...

Time leaves out validation, and the first step, which compiles. Bands are two standard errors.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

target, *runs = map(Path, sys.argv[1:])
figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
for run in runs:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    held_out = [(line["seconds"], line["held_out"]) for line in lines if "held_out" in line]
    seconds = np.array([at - lines[0]["seconds"] for at, _ in held_out])
    loss = np.array([found["loss"] for _, found in held_out])
    error = np.array([2 * (found["loss_error"] or 0) for _, found in held_out])
    axes.plot(seconds, loss, "o-", markersize=4, label=run.name)
    axes.fill_between(seconds, loss - error, loss + error, alpha=0.2)
bound = ", upper bound" if held_out[-1][1]["upper_bound"] else ""
axes.set(xlabel="seconds of training", ylabel=f"held-out nats a token{bound}", xlim=(0, None))
axes.legend()
figure.savefig(target, dpi=150)
