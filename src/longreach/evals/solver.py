"""Connects the generated tasks to a model: to test it, and to train it."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch

from longreach.api import Model
from longreach.engine import Sampling
from longreach.errors import LongreachError
from longreach.evals.tasks import Example, Materials, Task
from longreach.objectives import Batch, objective_for
from longreach.spec.model import ModelSpec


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
            problem = objective.pose(Batch(documents, [0] * len(group), scored), network.device)
            asked = problem.weights > 0
            logits = network.logits(network(problem.ids, problem.step).hidden[asked])
            right = logits[:, : spec.mask_token_id].argmax(1) == problem.targets[asked]
            hits += (part.tolist() for part in right.cpu().split([len(e.scored) for e in group]))
        return hits


@dataclass(frozen=True)
class TaskBatches:
    """A trainer's source of batches: a fresh example in every row, with loss on its answer.

    Lengths are drawn from `shortest` to `length`, and rows are padded to one shape.
    """

    task: Task
    materials: Materials
    spec: ModelSpec
    length: int
    shortest: int
    seed: int

    def __call__(self, rows: range) -> Batch:
        width = self.length + (self.spec.objective == "ar")
        documents = torch.full((len(rows), width), self.materials.tokenizer.eos_id or 0)
        scored, seeds = [], []
        for document, row in zip(documents, rows, strict=True):
            key = f"train/{self.seed}/{row}"
            rng = Random(key)
            example = self.task.example(
                self.materials, rng.randint(self.shortest, self.length), key
            )
            end = len(example.ids)
            document[:end] = torch.tensor(example.ids)
            # Decoding masks the rest of the answer's block, so diffusion must learn to fill it.
            rest = range(end, min(width, end + -end % self.spec.block_size))
            scored.append(_flags([*example.scored, *rest], width))
            seeds.append(rng.getrandbits(63))
        return Batch(list(documents), seeds, scored)


def check_vocabulary(spec: ModelSpec, examples: Sequence[Example]) -> None:
    highest, limit = max(max(e.ids) for e in examples), spec.mask_token_id or spec.vocab_size
    if highest >= limit:
        raise LongreachError(f"the task uses token {highest}, but the model's end at {limit - 1}")


def _flags(positions: Sequence[int], length: int) -> torch.Tensor:
    return torch.zeros(length, dtype=torch.bool).index_fill_(0, torch.tensor(positions), True)
