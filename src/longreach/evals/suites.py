"""Named sets of lm-evaluation-harness tasks, and running any of its tasks."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from math import hypot, isfinite
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import torch

from longreach.errors import LongreachError, unknown

if TYPE_CHECKING:
    from longreach.evals.harness import HarnessModel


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


def load_tasks(names: Sequence[str]) -> list[Any]:
    """The harness's tasks for names of tasks and groups, and for paths of task files."""
    if find_spec("lm_eval") is None:
        raise LongreachError("these tasks need lm-eval: pip install 'longreach[eval]'")
    from lm_eval.tasks import TaskManager

    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    if missing := [name for name in files if not Path(name).is_file()]:
        raise LongreachError(f"the task file {missing[0]} does not exist")
    # Indexing the harness's thousands of tasks is slow, so files alone do without.
    manager = TaskManager(include_defaults=len(files) < len(names))
    tasks: dict[str, Any] = {}
    for name in names:
        if name not in files and name not in manager.all_tasks:
            raise unknown("lm-eval task", name, get_close_matches(name, manager.all_tasks, 5, 0))
        with _running_task_code(f"cannot load the task {name}"):
            loaded = manager.load([name])["tasks"]
        if repeated := tasks.keys() & loaded:
            raise LongreachError(f"{name} repeats the task {min(repeated)}")
        tasks |= loaded
    return list(tasks.values())


def run_tasks(
    model: "HarnessModel", tasks: list[Any], *, limit: int | None = None, shots: int | None = None
) -> dict[str, Any]:
    """Each task's metrics with their standard errors, on its first `limit` items."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    with _running_task_code("lm-eval failed"):
        report = simple_evaluate(
            model,
            tasks=tasks,
            task_manager=TaskManager(include_defaults=False),
            limit=limit,
            num_fewshot=shots,
            bootstrap_iters=1000,
            log_samples=False,
        )
    results = {name: _metrics(figures) for name, figures in report["results"].items()}
    return {"tasks": results, "average": _average(results), "truncated": model.truncated}


@contextmanager
def _running_task_code(failure: str) -> Iterator[None]:
    """A task runs templates and code of its own, which may print or raise anything."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (LongreachError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise LongreachError(f"{failure}: {type(error).__name__}: {error}") from None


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
