"""A comparison's table, for spreadsheets and for papers."""

import csv
from dataclasses import replace
from io import StringIO

from longreach.evals.compare.results import Comparison, Group

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    # After the end of a row, these would be read as its options.
    | {"[": "{[}", "*": "{*}"}
)


def as_csv(comparison: Comparison) -> str:
    rows, text = comparison.table, StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_latex(comparison: Comparison) -> str:
    """The caption has the caveats, so that they go wherever the figures do."""
    metric, groups = comparison.metric, comparison.ranked
    label = metric.label.removeprefix("held-out ").capitalize()
    headings = ["Model", "Parameters", "Tokens", "Rate", label, "95% interval"]
    counts = sorted({len(group.scored) for group in groups if group.scored}) or [0]
    seeds = f"{' or '.join(map(str, counts))} seed{'s' * (counts != [1])}"
    caption = f"{comparison.title.removesuffix('.')}: means of {seeds}, with Student's intervals."
    if caveats := comparison.caveats(*groups):
        caption += f" Caveats: {'; '.join(caveats)}."
    if any(pair.verdict == "not comparable" for pair in comparison.differences):
        caption += " Some rows are not comparable."
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{caption.translate(_LATEX)}}}",
        r"\begin{tabular}{lrrrrr}",
        r"\toprule",
        " & ".join(headings).replace("%", r"\%") + r" \\",
        r"\midrule",
        *(" & ".join(_cells(group, comparison)) + r" \\" for group in groups),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cells(group: Group, comparison: Comparison) -> list[str]:
    run, score, metric = group.runs[0], group.score, comparison.metric
    return [
        replace(group, arm=comparison.labels[group.arm]).name.translate(_LATEX),
        f"{run.identity.spec.parameter_count():,}",
        f"{run.tokens:,}",
        f"{group.learning_rate:g}",
        r"$\le$ " * group.upper_bound + metric.shown(score.mean) if score else "diverged",
        metric.interval(score) if score and score.interval else "--",
    ]
