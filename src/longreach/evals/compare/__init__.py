"""Trains architectures on equal terms over several seeds, and reports how they differ."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from longreach.errors import LongreachError
from longreach.evals.compare.campaign import run_plan
from longreach.evals.compare.finished import compare_runs
from longreach.evals.compare.plan import Plan, load_plan, saved_plan
from longreach.evals.compare.results import Comparison

__all__ = ["Comparison", "Plan", "compare", "compare_runs", "load_plan", "run_plan", "saved_plan"]


def compare(
    plan: Mapping[str, Any] | str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    jobs: int = 1,
    note: Callable[[str], None] | None = None,
) -> Comparison:
    """Carry out a plan in the folder `out`, or continue it there, and write its report.

    `plan` has a plan's keys, or is its file. Given a list of finished runs, nothing is trained.
    With several `jobs`, runs go to new processes, which import the calling script. `note` gets a
    line as each run ends.
    """
    out = Path(out).expanduser()
    if not isinstance(jobs, int) or jobs < 1:
        raise LongreachError(f"jobs must be a positive number, got {jobs!r}")
    if isinstance(plan, list | tuple) and plan and all(isinstance(p, str | Path) for p in plan):
        return compare_runs([Path(folder).expanduser() for folder in plan], out)
    if isinstance(plan, str | Path):
        parsed = load_plan(Path(plan).expanduser(), {}, {})
    elif isinstance(plan, Mapping):
        try:  # As plan.json will hold it, so that a later call finds it equal.
            parsed = Plan.parse(to_jsonable_python(dict(plan)))
        except PydanticSerializationError as error:
            raise LongreachError(f"a plan holds only data, paths and specs: {error}") from None
    else:
        raise LongreachError(f"expected a plan, its file or a list of runs, got {plan!r:.60}")
    return run_plan(parsed, out, jobs=jobs, note=note or (lambda text: None))
