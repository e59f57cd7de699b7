"""What `bench decode` measures, as a file and as plots."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from longreach.spec.schema import Record


class Point(Record):
    """A batch of sequences that each hold `context` tokens. A step is one pass of the network.

    `prefill_seconds` is for the whole batch, and None if the cache was filled with noise instead.
    `read_bytes` is the least that a step must read. Peaks are None on a CPU.
    """

    context: PositiveInt
    batch: PositiveInt
    step_ms: PositiveFloat
    tokens_per_second: PositiveFloat
    read_bytes: PositiveInt
    bandwidth_share: PositiveFloat
    state_bytes: int
    peak_bytes: PositiveInt | None
    prefill_seconds: PositiveFloat | None
    prefill_peak_bytes: PositiveInt | None
    graphs: bool


class Setting(Record):
    context: PositiveInt
    batch: PositiveInt


class Sweep(Record):
    """One model's points, and the settings that did not fit in memory."""

    model: str
    parameters: PositiveInt
    random_weights: bool
    dtype: str
    weight_bytes: PositiveInt
    block_size: PositiveInt
    steps_per_block: PositiveInt
    hardware: str
    copy_bytes_per_second: PositiveFloat
    points: tuple[Point, ...] = ()
    out_of_memory: tuple[Setting, ...] = ()

    def memory(self, point: Point) -> int:
        """The peak while decoding where it was measured, or else the weights and the state."""
        return point.peak_bytes or self.weight_bytes + point.state_bytes


class Report(Record):
    version: Literal[1] = 1
    sweeps: tuple[Sweep, ...]


def tokens_label(tokens: float) -> str:
    return f"{tokens // 1024:g}k" if tokens % 1024 == 0 else f"{tokens:g}"


class Quantity(NamedTuple):
    label: str
    value: Callable[[Sweep, Point], float | None]
    scale: str = "linear"


LATENCY = Quantity("ms a step", lambda _, point: point.step_ms)
MEMORY = Quantity("memory, GB", lambda sweep, point: sweep.memory(point) / 1e9)
THROUGHPUT = Quantity("tokens a second", lambda _, point: point.tokens_per_second)
BANDWIDTH = Quantity("% of copy bandwidth", lambda _, point: 100 * point.bandwidth_share)
PREFILL = Quantity(
    "prefill, seconds a prompt",
    lambda _, point: point.prefill_seconds and point.prefill_seconds / point.batch,
    "log",
)


def plot(report: Report, folder: Path) -> None:
    """Write latency-memory.png, and decode.png with every quantity."""
    from longreach.plots import panels

    sweeps = [sweep for sweep in report.sweeps if sweep.points]
    with panels(folder / "latency-memory.png", columns=2) as axes:
        _against_context(axes, [LATENCY, MEMORY], sweeps)
    with panels(folder / "decode.png", columns=3, rows=2) as axes:
        _against_context(axes[:5], [LATENCY, MEMORY, PREFILL, THROUGHPUT, BANDWIDTH], sweeps)
        if any(len({point.batch for point in sweep.points}) > 1 for sweep in sweeps):
            _against_batch(axes[5], sweeps)
        else:
            axes[5].remove()


def _against_batch(panel: Any, sweeps: Sequence[Sweep]) -> None:
    for color, sweep in enumerate(sweeps):
        context = max({p.context for p in sweep.points}, key=_batches_of(sweep))
        line = sorted((p.batch, p.tokens_per_second) for p in sweep.points if p.context == context)
        label = f"{sweep.model} at {tokens_label(context)}"
        panel.plot(*zip(*line, strict=True), "o-", color=f"C{color}", label=label)
    panel.set_xscale("log", base=2)
    panel.set(xlabel="batch", ylabel=THROUGHPUT.label, ylim=(0, None))
    panel.legend()


def _batches_of(sweep: Sweep) -> Callable[[int], tuple[int, int]]:
    """Ranks contexts by the batch sizes measured at each, and then by length."""
    return lambda context: (sum(point.context == context for point in sweep.points), context)


def _against_context(
    axes: Sequence[Any], quantities: Sequence[Quantity], sweeps: Sequence[Sweep]
) -> None:
    """A line for each model, at the smallest batch that it ran."""
    contexts = sorted({point.context for sweep in sweeps for point in sweep.points})
    for panel, quantity in zip(axes, quantities, strict=True):
        for color, sweep in enumerate(sweeps):
            batch = min(point.batch for point in sweep.points)
            values = {p.context: quantity.value(sweep, p) for p in sweep.points if p.batch == batch}
            line = sorted((context, value) for context, value in values.items() if value)
            label = sweep.model if batch == 1 else f"{sweep.model}, batch {batch}"
            if line:
                panel.plot(*zip(*line, strict=True), "o-", color=f"C{color}", label=label)
        panel.set_xscale("log", base=2)
        panel.set_xticks(contexts, [tokens_label(context) for context in contexts])
        panel.set_xticks([], minor=True)
        panel.set(xlabel="context, tokens", ylabel=quantity.label)
        if quantity.scale == "log" and panel.lines:
            panel.set_yscale("log")
        else:
            panel.set_ylim(bottom=0)
    axes[0].legend()
    conditions = [f"{sweep.hardware}, {sweep.dtype}" for sweep in sweeps]
    conditions += ["random weights" for sweep in sweeps if sweep.random_weights]
    axes[0].figure.suptitle("; ".join(dict.fromkeys(conditions)), fontsize="medium")
