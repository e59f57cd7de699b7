"""One run of a comparison: train it, test it, and record how it ended."""

from dataclasses import dataclass
from pathlib import Path

import torch

from longreach.api import load
from longreach.data.stored import write_record
from longreach.errors import LongreachError
from longreach.evals.accuracy import Cell, measure_accuracy
from longreach.evals.compare.entries import Entry
from longreach.evals.compare.plan import TaskPlan, is_incidental
from longreach.evals.compare.runs import TRIAL, Trial
from longreach.evals.solver import ModelSolver, TaskBatches
from longreach.ops.placement import resolve_device
from longreach.train import Diverged, train
from longreach.train.folder import RunFolder


@dataclass(frozen=True)
class Job:
    """`entry` has the run's seed. `jobs` runs share the machine, this one included."""

    folder: Path
    entry: Entry
    task: TaskPlan | None
    jobs: int

    @property
    def done(self) -> bool:
        return (self.folder / TRIAL).exists()

    def check_folder(self) -> None:
        """Refuse a run that is no longer the planned one, as after `train --resume --steps`."""
        folder, entry = RunFolder(self.folder), self.entry
        if not folder.has_trained:
            return
        identity = folder.read_identity()
        found = folder.read_config().flat()
        found |= {"architecture": identity.spec, "text": identity.data_fingerprint}
        planned = entry.config.given()
        planned |= {"architecture": entry.spec, "text": entry.corpus and entry.corpus.fingerprint}
        for key in planned.keys() - {"data.path", "data.validation"}:
            if found.get(key) != planned[key] and not is_incidental(key):
                raise LongreachError(
                    f"{self.folder} no longer has the {key} that the plan gives it; move it "
                    "elsewhere to have it trained again, or choose another --out"
                )

    def __call__(self) -> None:
        device = resolve_device(self.entry.config.system.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        trial = Trial(jobs=self.jobs, device=name, task=self.task and self.task.model_dump())
        try:
            if self.task is None:
                self._train(None)
            else:
                trial = trial.replace(cells=self._train_and_test(self.task, device))
        except Diverged:
            trial = trial.replace(diverged=True)
        write_record(self.folder / TRIAL, trial)

    def _train(self, batches: TaskBatches | None) -> None:
        resume = RunFolder(self.folder).has_trained
        train(self.entry.config, self.folder, resume=resume, batches=batches)

    def _train_and_test(self, plan: TaskPlan, device: torch.device) -> list[Cell]:
        task, materials, config = plan.task(), self.entry.materials(plan), self.entry.config
        length = config.budget.length
        shortest, lengths = plan.shortest or length, plan.lengths or [length]
        batches = TaskBatches(task, materials, self.entry.spec, length, shortest, config.seed)
        self._train(batches)
        solver = ModelSolver(load(self.folder, device, "auto"), batch_size=32)
        return measure_accuracy(solver, task, materials, lengths, plan.depths, samples=plan.samples)
