"""Carries out a plan in a folder, from wherever an earlier attempt stopped.

plan.json                    the plan, which a later attempt must agree with
data/                        the prepared text
runs/                        one ordinary run folder each
results.json, results.csv, results.tex, report.html, plots/
"""

import shutil
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import torch

from longreach.api import load
from longreach.data.stored import locked, write_record
from longreach.errors import LongreachError
from longreach.evals.compare.entries import Entry, settle
from longreach.evals.compare.plan import PLAN, Plan, TaskPlan, saved_plan
from longreach.evals.compare.provenance import repeat_arguments
from longreach.evals.compare.report import RESULTS, write_report
from longreach.evals.compare.results import (
    ACCURACY,
    BITS_PER_BYTE,
    Comparison,
    Group,
    Metric,
    Search,
)
from longreach.evals.compare.runs import TRIAL, Trial, read_run
from longreach.evals.compare.workers import Workers
from longreach.evals.solver import Cell, ModelSolver, TaskBatches, measure_accuracy
from longreach.ops.placement import resolve_device
from longreach.train import Diverged, train
from longreach.train.config import is_incidental
from longreach.train.run import RunFolder

# The search has seeds of its own, so that the luck that picked a rate is not counted again.
_FIRST_SEARCH_SEED = 1000
# Below this, a run uses one core better than several.
_ONE_CORE_PARAMETERS = 10**7


def run_plan(
    plan: Plan,
    out: Path,
    *,
    jobs: int | None = None,
    note: Callable[[str], None] = lambda text: None,
    prepare_worker: Callable[[], None] | None = None,
    program: str = "longreach",
) -> Comparison:
    """Train what is missing, `jobs` runs at once, and write the results and the report.

    `program` starts the command that repeats it.
    """
    device = plan.device
    with _claimed(out, plan):
        entries = settle(plan, out / "data", device)
        write_record(out / PLAN, plan)
        small = all(entry.spec.parameter_count() < _ONE_CORE_PARAMETERS for entry in entries)
        jobs = jobs or (torch.get_num_threads() if small and device == "cpu" else 1)
        most_an_entry = max(plan.seeds, len(plan.learning_rates) * plan.search_seeds)
        jobs = min(jobs, len(entries) * most_an_entry)
        with Workers(jobs, prepare_worker) as workers:
            groups, searches = _Campaign(plan, out, jobs, workers, note).carry_out(entries)
        command = f"{program} {repeat_arguments(plan, out)}"
        comparison = Comparison(plan.title, _metric(plan), groups, searches, plan, command)
        write_report(comparison, out)
    return comparison


@dataclass(frozen=True)
class Job:
    """One run of a comparison: train it, test it, and record how it ended.

    `entry` has the run's seed. `jobs` runs share the machine, this one included.
    """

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
        trial = Trial(jobs=self.jobs, device=name, task=self.task and self.task.terms())
        try:
            if self.task is None:
                self._train(None)
            else:
                trial = trial.replace(cells=self._train_and_test(self.task, device))
        except Diverged:
            trial = trial.replace(diverged=True)
        except torch.OutOfMemoryError:  # Training explains its own.
            raise LongreachError(
                f"{self.folder.name} ran out of GPU memory in its test; finished runs are kept, so "
                "resume the comparison with fewer --jobs, or with the GPU to itself"
            ) from None
        write_record(self.folder / TRIAL, trial)

    def _train(self, batches: TaskBatches | None) -> None:
        resume = RunFolder(self.folder).has_trained
        train(self.entry.config, self.folder, resume=resume, batches=batches)

    def _train_and_test(self, plan: TaskPlan, device: torch.device) -> list[Cell]:
        task, materials, config = plan.task(), self.entry.materials(plan), self.entry.config
        budget, spec = config.budget, self.entry.spec
        batches = TaskBatches(
            task, materials, spec, budget, config.seed, plan.shortest, plan.curriculum
        )
        self._train(batches)
        solver = ModelSolver(load(self.folder, device, "auto"), batch_size=32)
        lengths = plan.lengths or [budget.length]
        test = int(config.seed >= _FIRST_SEARCH_SEED)  # A search has its own examples too.
        return measure_accuracy(
            solver, task, materials, lengths, plan.depths, samples=plan.samples, seed=test
        )


@dataclass(frozen=True)
class _Campaign:
    plan: Plan
    out: Path
    jobs: int
    workers: Workers
    note: Callable[[str], None]

    def carry_out(self, entries: Sequence[Entry]) -> tuple[list[Group], list[Search]]:
        searches = self._searches(entries) if self.plan.learning_rates else []
        rates: Sequence[float | None] = [search.best.learning_rate for search in searches]
        chosen = list(zip(entries, rates or [None] * len(entries), strict=True))
        return self._groups("run", chosen, range(self.plan.seeds)), searches

    def _searches(self, entries: Sequence[Entry]) -> list[Search]:
        """All arms try the plan's rates. Then in each round, those with an open end go past it."""
        plan, searches = self.plan, []
        seeds = range(_FIRST_SEARCH_SEED, _FIRST_SEARCH_SEED + plan.search_seeds)
        tried: list[list[Group]] = [[] for _ in entries]
        # Rate by rate: workers that began on one arm would all compile the same kernels.
        asked = [(at, rate) for rate in sorted(plan.learning_rates) for at in range(len(entries))]
        for stage in ["search", *["wider search"] * plan.widen]:
            groups = self._groups(stage, [(entries[at], rate) for at, rate in asked], seeds)
            for (at, _), group in zip(asked, groups, strict=True):
                insort(tried[at], group, key=attrgetter("learning_rate"))
            searches = [Search(groups, _metric(plan)) for groups in tried]
            asked = [(at, rate) for at, search in enumerate(searches) if (rate := search.next_rate)]
            if not asked:
                break
        return searches

    def _groups(
        self, stage: str, chosen: Sequence[tuple[Entry, float | None]], seeds: range
    ) -> list[Group]:
        table = [[self._job(entry, rate, seed) for seed in seeds] for entry, rate in chosen]
        # Seed by seed, so that a change in the machine's load affects all arms' speeds alike.
        jobs = [job for same_seed in zip(*table, strict=True) for job in same_seed]
        left = [job for job in jobs if not job.done]
        self.note(f"{stage}: {len(left)} of {len(jobs)} to train, {self.jobs} at a time")
        for count, job in enumerate(self.workers.run(left), len(jobs) - len(left) + 1):
            run = read_run(job.folder)
            outcome = "diverged" if run.score is None else f"{run.score:.4f}"
            self.note(
                f"{stage} {count}/{len(jobs)}  {job.folder.name}  {outcome}  {run.seconds:.0f} s"
            )
        return [
            Group(
                entry.arm,
                entry.size if len(self.plan.sizes) > 1 else None,
                [read_run(job.folder) for job in row],
            )
            for (entry, _), row in zip(chosen, table, strict=True)
        ]

    def _job(self, entry: Entry, rate: float | None, seed: int) -> Job:
        own = {"seed": seed} | ({"optimizer.learning_rate": rate} if rate else {})
        folder = self.out / "runs" / entry.folder_name(seed, rate)
        job = Job(folder, entry.with_settings(own), self.plan.task, self.jobs)
        job.check_folder()
        return job


def _metric(plan: Plan) -> Metric:
    return ACCURACY if plan.task else BITS_PER_BYTE


@contextmanager
def _claimed(out: Path, plan: Plan) -> Iterator[None]:
    """Be the one process that writes `out`. If no run could start, leave nothing behind."""
    lock = out / ".compare.lock"
    if (out / PLAN).exists():
        plan.check_continues(saved_plan(out), out)
    elif out.is_dir() and any(out.iterdir()) and not lock.exists():
        raise LongreachError(f"{out} is not empty and holds no comparison; choose another --out")
    with locked(lock, "comparing"):
        try:
            yield
        finally:
            if not any(out.glob("runs/*/run.json")) and not (out / RESULTS).exists():
                shutil.rmtree(out / "data", ignore_errors=True)
                (out / PLAN).unlink(missing_ok=True)
                with suppress(OSError):
                    (out / "runs").rmdir()
