"""Named sets of lm-evaluation-harness tasks, and running any of its tasks."""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from math import hypot, isfinite
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from longreach.errors import LongreachError, unknown
from longreach.text import Tokenizer

if TYPE_CHECKING:
    from longreach.evals.harness import HarnessModel


@dataclass(frozen=True)
class Suite:
    """Names of the harness's tasks or paths of task files, and how over-long prompts are cut."""

    tasks: Sequence[str]
    truncation: Literal["left", "middle"] = "left"
    max_length: int | None = None


_RULER_LENGTH = 4096
_RULER_EXAMPLE = 500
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


Tasks = dict[int | None, list[Any]]
"""The harness's tasks by the length that their text was made for, or under None."""


def load_tasks(
    names: Sequence[str],
    tokenizer: Callable[[], Tokenizer],
    lengths: Sequence[int] = (),
    seed: int = 0,
) -> Tasks:
    """The tasks for names of tasks and groups, and for paths of task files.

    Those that make their own text, as RULER's do, make it for each of `lengths`, measured by the
    model's `tokenizer`. That is asked for only once the names are known to be right.
    """
    if find_spec("lm_eval") is None:
        raise LongreachError("these tasks need lm-eval: pip install 'longreach[eval]'")
    from lm_eval.tasks import TaskManager

    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    if missing := [name for name in files if not Path(name).is_file()]:
        raise LongreachError(f"the task file {missing[0]} does not exist")
    tasks: Tasks = defaultdict(list)
    with TemporaryDirectory() as folder:
        # The manager hands each task what this holds when the task is loaded.
        metadata: dict[str, Any] = {"tokenizer": folder}
        # Indexing the harness's thousands of tasks is slow, so files alone do without.
        manager = TaskManager(include_defaults=len(files) < len(names), metadata=metadata)
        for name in names:
            if name not in files and name not in manager.all_tasks:
                near = get_close_matches(name, manager.all_tasks, 5, 0)
                raise unknown("lm-eval task", name, near)
        tokenizer().save(folder)
        each_length: list[int | None] = [*sorted(set(lengths))] or [None]
        for name in names:
            for length in each_length:
                metadata |= _length_setting(name, length, tokenizer())
                random.seed(seed)
                np.random.seed(seed % 2**32)
                with _running_task_code(f"cannot load the task {name}"):
                    loaded = manager.load([name])["tasks"]
                sized = any(task.config.custom_dataset for task in loaded.values())
                peers = tasks[length if sized else None]
                if repeated := loaded.keys() & {task.task_name for task in peers}:
                    raise LongreachError(f"{name} repeats the task {min(repeated)}")
                peers += loaded.values()
                if not sized:
                    break
    if lengths and tasks.keys() == {None}:
        raise LongreachError("--lengths is for tasks that make their own text, such as RULER's")
    return tasks


def _length_setting(name: str, length: int | None, tokenizer: Tokenizer) -> dict[str, Any]:
    if name.startswith("babilong"):
        # It would otherwise run with no haystack at all.
        if length is None or length % 1024:
            raise LongreachError(f"{name} needs --lengths in whole k, such as 4k,16k")
        return {"max_seq_lengths": "1M" if length == 2**20 else f"{length // 1024}k"}
    if name in ("ruler_vt", "ruler", "longcxt"):
        _check_variable_tracking(length or _RULER_LENGTH, tokenizer)
    return {} if length is None else {"max_seq_lengths": [length]}


def _check_variable_tracking(length: int, tokenizer: Tokenizer) -> None:
    """The harness's generator retries for ever, deaf to Ctrl-C, if its least text does not fit."""
    from lm_eval.tasks.ruler.vt_utils import generate_input_output

    def tokens(noise_lines: int, example: bool) -> int:
        drafts = (generate_input_output(noise_lines, 1, 4, example) for _ in range(20))
        return max(len(tokenizer.encode_prompt(f"{text} {names}")) for text, names in drafts) + 30

    if tokens(5, True) > _RULER_EXAMPLE:
        raise LongreachError(
            f"ruler_vt's worked example must fit in {_RULER_EXAMPLE} tokens, which takes a "
            "tokenizer with longer ones; --task variable-tracking has no such need"
        )
    if length < (least := _RULER_EXAMPLE + tokens(10, False)):
        raise LongreachError(f"ruler_vt needs a length of at least {least} tokens, got {length}")


def run_tasks(
    model: "HarnessModel",
    tasks: Tasks,
    *,
    limit: int | None = None,
    shots: int | None = None,
    chat: bool = False,
) -> dict[str, Any]:
    """Each task's metrics with their standard errors, on its first `limit` items at each length."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    results: dict[str, dict[str, Any]] = defaultdict(dict)
    for length, peers in tasks.items():
        with _running_task_code("lm-eval failed"):
            report = simple_evaluate(
                model,
                tasks=peers,
                task_manager=TaskManager(include_defaults=False),
                limit=limit,
                num_fewshot=shots,
                apply_chat_template=chat,
                bootstrap_iters=1000,
                log_samples=False,
            )
        for name, figures in report["results"].items():
            results[name] |= _at_length(_metrics(figures), length)
    return {"tasks": dict(results), "average": _average(results), "truncated": model.truncated}


def _at_length(metrics: dict[str, Any], length: int | None) -> dict[str, Any]:
    """RULER names each metric for a length, and gives −1 for lengths that did not run."""
    return {
        name if name.isdecimal() or length is None else f"{name}@{length}": score
        for name, score in metrics.items()
        if not (name.isdecimal() and score["mean"] == -1)
    }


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
