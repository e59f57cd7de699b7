"""A solver's accuracy on a generated task, for each length and depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from longreach.errors import LongreachError
from longreach.evals.statistics import Estimate, mean
from longreach.evals.tasks import Materials, Solver, Task

STANDARD_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)

_EXAMPLES_AT_ONCE = 64


@dataclass(frozen=True)
class Cell:
    """The marks at one length and depth. Without a depth, each example draws its own."""

    length: int
    depth: float | None
    marks: list[float]

    @property
    def accuracy(self) -> Estimate:
        return mean(self.marks)

    def as_json(self) -> dict[str, object]:
        return {"length": self.length, "depth": self.depth} | accuracy_json([self])


def pooled(cells: Sequence[Cell]) -> Estimate:
    return mean([mark for cell in cells for mark in cell.marks])


def accuracy_json(cells: Sequence[Cell]) -> dict[str, object]:
    accuracy, samples = pooled(cells), sum(len(cell.marks) for cell in cells)
    return {"accuracy": accuracy.mean, "accuracy_stderr": accuracy.stderr, "samples": samples}


def check_grid(
    task: Task, materials: Materials, lengths: Sequence[int], depths: Sequence[float]
) -> None:
    """Refuse what would otherwise fail midway."""
    if depths and not task.has_depth:
        raise LongreachError(f"{task.name} asks for several facts, so it has no depth")
    if not all(0 <= depth <= 1 for depth in depths):
        raise LongreachError("a depth lies between 0, the start of the context, and 1, its end")
    task.example(materials, min(lengths), "check")


def measure_accuracy(
    solver: Solver,
    task: Task,
    materials: Materials,
    lengths: Sequence[int],
    depths: Sequence[float] = (),
    *,
    samples: int,
    seed: int = 0,
    progress: Callable[[int], None] = lambda examples: None,
) -> list[Cell]:
    """Mark `samples` examples in each cell. None of them is ever a training example."""
    check_grid(task, materials, lengths, depths)

    def cell(length: int, depth: float | None) -> Cell:
        marks: list[float] = []
        for first in range(0, samples, _EXAMPLES_AT_ONCE):
            examples = [
                task.example(materials, length, f"test/{seed}/{depth}/{index}", depth)
                for index in range(first, min(first + _EXAMPLES_AT_ONCE, samples))
            ]
            marks += task.marks(solver, examples)
            progress(len(examples))
        return Cell(length, depth, marks)

    places: Sequence[float | None] = sorted(set(depths)) or [None]
    return [cell(length, depth) for length in sorted(set(lengths)) for depth in places]
