"""Named sets of lm-evaluation-harness tasks, and running any of its tasks."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from math import hypot, isfinite
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from longreach.errors import LongreachError, unknown
from longreach.spec.document import read_document

if TYPE_CHECKING:
    from longreach.api import Model


@dataclass(frozen=True)
class Suite:
    """Names of the harness's tasks or paths of task files, and how over-long prompts are cut."""

    tasks: Sequence[str]
    truncation: Literal["left", "middle"] = "left"
    max_length: int | None = None


_SHORT = "lambada_openai hellaswag piqa arc_easy arc_challenge winogrande openbookqa boolq"
_LONGBENCH_ENGLISH_AND_CODE = """
narrativeqa qasper multifieldqa_en hotpotqa 2wikimqa musique gov_report qmsum multi_news trec
triviaqa samsum passage_count passage_retrieval_en lcc repobench-p
"""

SUITES = {
    "short": Suite(_SHORT.split()),
    "longbench": Suite(
        [f"longbench_{name}" for name in _LONGBENCH_ENGLISH_AND_CODE.split()], "middle", 16384
    ),
}


def run_suite(
    model: "Model",
    suite: Suite,
    *,
    source: str | None = None,
    limit: int | None = None,
    shots: int | None = None,
    batch_size: int = 16,
    seed: int = 0,
) -> dict[str, Any]:
    """Each task's metrics with their standard errors, on its first `limit` items.

    `source` is where the model was loaded from, as `HarnessModel` takes it.
    """
    if find_spec("lm_eval") is None:
        raise LongreachError("these tasks need lm-eval: pip install 'longreach[eval]'")
    from lm_eval import simple_evaluate

    from longreach.evals.harness import HarnessModel

    adapter = HarnessModel(
        model,
        source=source,
        batch_size=batch_size,
        max_length=suite.max_length,
        truncation=suite.truncation,
        seed=seed,
    )
    with redirect_stdout(sys.stderr):
        manager, tasks = _load(suite.tasks)
        report = simple_evaluate(
            adapter,
            tasks=tasks,
            task_manager=manager,
            limit=limit,
            num_fewshot=shots,
            bootstrap_iters=1000,
            log_samples=False,
        )
    results = {name: _metrics(figures) for name, figures in report["results"].items()}
    return {"tasks": results, "average": _average(results), "truncated": adapter.truncated}


def _load(names: Sequence[str]) -> tuple[Any, list[Any]]:
    """Indexing the harness's thousands of tasks is slow, so local files alone do without."""
    from lm_eval.tasks import TaskManager

    files = {name: Path(name) for name in names if name.endswith((".yaml", ".yml"))}
    for path in files.values():
        if "task" not in read_document(path):
            raise LongreachError(f"{path} is not a task file of lm-eval: it has no `task`")
    manager = TaskManager(include_defaults=len(files) < len(names))
    tasks = []
    for name in names:
        if name not in files and name not in manager.all_tasks:
            raise unknown("lm-eval task", name, get_close_matches(name, manager.all_tasks, 5, 0))
        try:
            loaded = manager.load([name])
        except Exception as error:  # A task runs code of its own, and may raise anything.
            raise LongreachError(f"cannot load the task {name}: {error}") from None
        tasks += loaded["tasks"].values()
    return manager, tasks


def _metrics(figures: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """`acc,none` and `acc_stderr,none` as `acc: {mean, stderr}`."""

    def number(value: Any) -> float | None:
        return (
            None if value is None or isinstance(value, str) or not isfinite(value) else float(value)
        )

    metrics = {}
    for key, value in figures.items():
        metric, comma, answer_filter = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            error = figures.get(f"{metric}_stderr,{answer_filter}")
            metrics[key.removesuffix(",none")] = {"mean": number(value), "stderr": number(error)}
    return metrics


def _average(results: dict[str, dict[str, Any]]) -> dict[str, float | None] | None:
    """The unweighted mean of the tasks' `acc` or `score`, if all have one."""
    scores = [metrics.get("acc") or metrics.get("score") for metrics in results.values()]
    known = [entry for entry in scores if entry and entry["mean"] is not None]
    if len(known) < len(scores):
        return None
    errors = [entry["stderr"] for entry in known]
    return {
        "mean": fmean(entry["mean"] for entry in known),
        "stderr": None if None in errors else hypot(*errors) / len(errors),
    }
