"""A model on the generated tasks: its accuracy by length and depth, and batches to train it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
import torch

from longreach.api import Model
from longreach.engine import Sampling
from longreach.errors import LongreachError
from longreach.evals.statistics import Estimate, flat_json, mean
from longreach.evals.tasks import Example, Materials, Solver, Task
from longreach.objectives import Batch, objective_for
from longreach.spec.model import ModelSpec
from longreach.train.config import TokenBudget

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
    return {**flat_json(accuracy=pooled(cells)), "samples": sum(len(c.marks) for c in cells)}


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


@dataclass(frozen=True)
class ModelSolver:
    model: Model
    batch_size: int = 16

    def complete(self, prompts: Sequence[list[int]], max_tokens: int) -> list[str]:
        sampling = Sampling(max_tokens=max_tokens, temperature=0)
        replies = self.model.complete(prompts, sampling, max_batch=self.batch_size)
        return [reply.text for reply in replies]

    @torch.no_grad()
    def predicts(self, examples: Sequence[Example]) -> list[list[bool]]:
        network, spec = self.model.network, self.model.spec
        check_vocabulary(spec, examples)
        # Under diffusion every answer is masked at once.
        objective = objective_for(spec, mask_rates=(1.0, 1.0))
        hits: list[list[bool]] = []
        for first in range(0, len(examples), self.batch_size):
            group = examples[first : first + self.batch_size]
            documents = [torch.tensor(example.ids) for example in group]
            scored = [_flags(example.scored, len(example.ids)) for example in group]
            inputs = objective.collate(Batch(documents, [0] * len(group), scored), network.device)
            asked = inputs.weights > 0
            logits = network.logits(network(inputs.ids, inputs.step).hidden[asked])
            right = logits[:, : spec.output_vocab_size].argmax(1) == inputs.targets[asked]
            hits += (part.tolist() for part in right.cpu().split([len(e.scored) for e in group]))
        return hits


@dataclass(frozen=True)
class TaskBatches:
    """A trainer's source of batches: fresh examples, with the loss on their answers.

    A row is one example, of `shortest` tokens or more, and is padded to its length. In the stages
    of a `curriculum`, a row is cut into as many examples of the stage's length as fill it. A stage
    with several lengths changes between them at every step.
    """

    task: Task
    materials: Materials
    spec: ModelSpec
    budget: TokenBudget
    seed: int
    shortest: int | None = None
    curriculum: Sequence[int | Sequence[int]] = ()

    def __call__(self, rows: range) -> Batch:
        stages = self.curriculum or [self.budget.length]
        step = rows[0] // self.budget.rows
        stage = stages[step * len(stages) // self.budget.steps]
        length = stage if isinstance(stage, int) else stage[step % len(stage)]
        count = self.budget.length // length
        examples: list[Example] = []
        seeds: list[int] = []
        for row in rows:
            rng = Random(key := f"train/{self.seed}/{row}")
            drawn = rng.randint(self.shortest or length, length)
            examples += self.task.several(self.materials, drawn, key, count)
            seeds += (rng.getrandbits(63) for _ in range(count))
        shape = len(examples), length + objective_for(self.spec).overlap
        documents = np.full(shape, self.materials.tokenizer.eos_id or 0, np.int64)
        scored = np.zeros(shape, bool)
        ends, places = np.array([[len(e.ids)] for e in examples]), np.arange(shape[1])
        documents[places < ends] = [token for e in examples for token in e.ids]
        answers = [at * shape[1] + place for at, e in enumerate(examples) for place in e.scored]
        scored.flat[answers] = True
        # Decoding masks the rest of the answer's block, so diffusion must learn to fill it.
        scored |= (ends <= places) & (places < ends + -ends % self.spec.block_size)
        return Batch(torch.from_numpy(documents).unbind(), seeds, torch.from_numpy(scored).unbind())


def check_vocabulary(spec: ModelSpec, examples: Sequence[Example]) -> None:
    highest, limit = max(max(e.ids) for e in examples), spec.output_vocab_size
    if highest >= limit:
        raise LongreachError(f"the task uses token {highest}, but the model's end at {limit - 1}")


def _flags(positions: Sequence[int], length: int) -> torch.Tensor:
    return torch.zeros(length, dtype=torch.bool).index_fill_(0, torch.tensor(positions), True)
