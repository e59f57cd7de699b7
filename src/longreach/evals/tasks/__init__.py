"""Tasks generated at any length, for testing and for training."""

from collections.abc import Mapping

from longreach.errors import unknown
from longreach.evals.tasks.needles import (
    MultiKey,
    MultiQuery,
    MultiValue,
    Needle,
    Passkey,
    VariableTracking,
)
from longreach.evals.tasks.phonebook import Phonebook
from longreach.evals.tasks.recall import Recall
from longreach.evals.tasks.task import Example, Haystack, Materials, Solver, Task

__all__ = ["TASKS", "Example", "Haystack", "Materials", "Solver", "Task", "task_named"]

TASKS: dict[str, type[Task]] = {
    kind.model_fields["name"].default: kind
    for kind in (
        Recall,
        Phonebook,
        Passkey,
        Needle,
        MultiKey,
        MultiValue,
        MultiQuery,
        VariableTracking,
    )
}


def task_named(name: str, settings: Mapping[str, object] | None = None) -> Task:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name].parse({**(settings or {}), "name": name})
