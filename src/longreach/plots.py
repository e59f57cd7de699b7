"""One look for every plot. Figures are made without pyplot, so no display is ever needed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_DASHES = ["-", "--", ":", "-.", (0, (7, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (1, 3))]
_MARKERS = "os^Dv*P<h>X"

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "font.size": 10,
    "pdf.fonttype": 42,  # Many journals refuse the default, Type 3.
    "text.parse_math": False,  # Names from users stay text.
    "axes.formatter.use_mathtext": False,
}


def series_style(index: int) -> dict[str, Any]:
    """Each series has its own dashes and marker, which tell it apart in grey."""
    choices: dict[str, Any] = {"color": COLORS, "linestyle": _DASHES, "marker": _MARKERS}
    return {name: values[index % len(values)] for name, values in choices.items()}


@contextmanager
def panels(
    target: Path | IO[bytes],
    columns: int = 1,
    rows: int = 1,
    format: str = "png",
    pdf: Path | None = None,
) -> Iterator[list[Any]]:
    """Yield a grid's axes, row by row, and then write the figure to `target` and any `pdf`."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(1.6 + 4.2 * columns, 0.4 + 3.2 * rows), layout="constrained")
        axes = list(figure.subplots(rows, columns, squeeze=False).flat)
        yield axes
        for axis in (axis for panel in axes for axis in (panel.xaxis, panel.yaxis)):
            _plain_log_labels(axis)
        with warnings.catch_warnings():
            # A letter that the font lacks is drawn as a box, with a warning for each time.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure.savefig(target, dpi=120, format=format)
            if pdf:
                figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})


def _plain_log_labels(axis: Any) -> None:
    """Log axes label themselves in math text, which is switched off."""
    if isinstance(axis.get_major_formatter(), matplotlib.ticker.LogFormatter):
        axis.set_major_formatter(lambda value, _: f"{value:g}")
    if isinstance(axis.get_minor_formatter(), matplotlib.ticker.LogFormatter):
        low, high = sorted(axis.get_view_interval())
        narrow = high < 30 * low and len(axis.get_major_locator()()) < 6
        axis.set_minor_formatter(
            lambda value, _: f"{value:g}" if narrow and f"{value:e}"[0] in "235" else ""
        )
