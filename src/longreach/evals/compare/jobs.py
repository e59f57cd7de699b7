"""One run of a comparison: train it, test it, and record how it ended."""

from dataclasses import dataclass
from pathlib import Path

import torch

from longreach.api import load
from longreach.evals.accuracy import measure_accuracy
from longreach.evals.compare.entries import initial_model, materials_for
from longreach.evals.compare.plan import TaskPlan
from longreach.evals.compare.runs import TRIAL, Trial
from longreach.evals.solver import ModelSolver, TaskBatches
from longreach.ops.placement import resolve_device
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer
from longreach.train import Diverged, TrainConfig, train
from longreach.train.folder import write_record


@dataclass(frozen=True)
class Job:
    """`jobs` runs share the machine with this one, itself included."""

    folder: Path
    config: TrainConfig
    spec: ModelSpec
    tokenizer: Tokenizer
    task: TaskPlan | None
    jobs: int

    @property
    def done(self) -> bool:
        return (self.folder / TRIAL).exists()

    def __call__(self) -> None:
        device = resolve_device(self.config.system.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        trial = Trial(jobs=self.jobs, device=name, task=self.task and self.task.model_dump())
        try:
            if self.task is None:
                train(self.config, self.folder, resume=True, load=initial_model)
            else:
                trial = self._on_task(self.task, trial, device)
        except Diverged:
            trial = trial.replace(diverged=True)
        write_record(self.folder / TRIAL, trial)

    def _on_task(self, plan: TaskPlan, trial: Trial, device: torch.device) -> Trial:
        task, materials = plan.task(), materials_for(plan, self.tokenizer)
        length, seed = self.config.batch.length or 0, self.config.seed
        batches = TaskBatches(task, materials, self.spec, length, plan.shortest or length, seed)
        train(self.config, self.folder, resume=True, load=initial_model, batches=batches)
        solver = ModelSolver(load(self.folder, device, "auto"), batch_size=32)
        lengths = plan.lengths or [length]
        cells = measure_accuracy(
            solver, task, materials, lengths, plan.depths, samples=plan.samples
        )
        return trial.replace(cells=cells)
