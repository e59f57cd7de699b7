"""Writes a comparison for programs and for people. The page needs no other file and no script."""

import json
from base64 import b64encode
from collections import Counter
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from longreach import __version__
from longreach.data.stored import write_atomically
from longreach.evals.compare.charts import charts
from longreach.evals.compare.results import LONG_CONTEXT, Comparison

RESULTS, REPORT, PLOTS = OUTPUTS = "results.json", "report.html", "plots"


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
