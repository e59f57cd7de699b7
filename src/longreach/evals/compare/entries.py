"""Puts a plan's arms on equal terms: one corpus, one budget, and matched sizes."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longreach.data import Corpus, is_corpus, prepare
from longreach.data.corpus import Manifest
from longreach.errors import LongreachError
from longreach.evals.compare.plan import Plan, TaskPlan
from longreach.evals.solver import check_grid, check_vocabulary
from longreach.evals.tasks import Haystack, Materials
from longreach.objectives import training_flops
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer
from longreach.train import TrainConfig
from longreach.train.config import model_spec, resolved
from longreach.train.initial import initial_model
from longreach.train.trainer import checked_network, run_tokenizer

# Few enough that nine tiny runs finish within a quarter of an hour on two cores.
_CPU_STEPS = 300


@dataclass(frozen=True)
class Entry:
    """An arm at one size. `corpus` is None on a generated task, and `initial` without `init`."""

    arm: str
    config: TrainConfig
    tokenizer: Tokenizer
    initial: ModelSpec | None
    corpus: Manifest | None
    size: str | None = None

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.config, self.tokenizer.size, self.initial)

    @property
    def flops_per_token(self) -> int:
        return training_flops(self.spec, self.config.budget.length, self.config.diffusion.form)

    def with_settings(self, settings: dict[str, Any]) -> "Entry":
        return replace(self, config=self.config.overridden(settings))

    def materials(self, task: TaskPlan) -> Materials:
        return Materials(self.tokenizer, Haystack.of_source(task.haystack, self.config.data))

    def folder_name(self, seed: int, rate: float | None) -> str:
        """Such as `sambay-tiny-seed0`. A name that had to be made safe ends in its digest."""
        parts = [self.arm, self.size, f"lr{rate}" if rate else None, f"seed{seed}"]
        name = "-".join(part for part in parts if part)
        safe = re.sub(r"[^a-z0-9.+]+", "-", name.lower())[-60:].strip("-.")
        return name if safe == name else f"{safe}-{_digest(name)}"


def settle(plan: Plan, data_folder: Path, device: str) -> list[Entry]:
    """Every arm at every size. The first arm decides what the plan leaves open."""
    arms = [_prepared(plan, arm, data_folder) for arm in plan.arms]
    entries: list[Entry] = []
    for size in plan.sizes or [None]:
        sized = arms
        if size is not None:
            sized = [replace(arm.with_settings({"size": size}), size=str(size)) for arm in arms]
        budget = _budget(plan, sized[0], device)
        first, *others = (replace(arm, config=arm.config.with_defaults(budget)) for arm in sized)
        if plan.match == "flops":
            others = [_resized(arm, first.flops_per_token) for arm in others]
        entries += [first, *others]
    for entry in entries:
        try:
            checked_network(resolved(entry.config, entry.spec, device), entry.spec, entry.tokenizer)
        except LongreachError as error:
            raise LongreachError(f"the arm {entry.arm}: {error}") from None
        if plan.task is not None:
            _check_task(plan.task, entry)
    return entries


def _prepared(plan: Plan, arm: str, data_folder: Path) -> Entry:
    """Arms that read the same text with the same tokenizer share one prepared corpus."""
    config = plan.config(arm)
    data, initial = config.data, initial_model(config)
    initial_spec = initial.spec if initial else None
    if plan.task is not None:
        return Entry(arm, config, run_tokenizer(config, initial), initial_spec, None)
    if not (data.held_out or data.validation):
        raise LongreachError("a comparison needs held-out text: data.held_out cannot be 0")
    if not isinstance(data.path, str):
        raise LongreachError("a comparison takes one source; train each run, and compare those")
    if not is_corpus(data.path):
        source = data.model_dump(include={"field", "encoding", "path", "max_tokens"})
        source |= data.model_dump(exclude={"held_out", "validation"}, exclude_defaults=True)
        folder = data_folder / _digest([source, config.tokenizer, config.init])
        if not is_corpus(folder):
            tokenizer = run_tokenizer(config, initial)
            prepare(data.path, folder, tokenizer, data, max_tokens=data.max_tokens)
        config = config.overridden({"data.path": str(folder), "data.max_tokens": None})
        if initial is None:  # The corpus brings the tokenizer, which may have been learnt for it.
            config = config.overridden({"tokenizer": None})
    manifest = Corpus(Path(str(config.data.path))).manifest
    return Entry(arm, config, run_tokenizer(config, initial), initial_spec, manifest)


def _budget(plan: Plan, first: Entry, device: str) -> dict[str, int]:
    corpus_tokens = first.corpus.tokens if first.corpus else None
    steps, rows, length = resolved(first.config, first.spec, device, corpus_tokens).budget
    if plan.tokens_per_parameter:
        tokens = plan.tokens_per_parameter * first.spec.parameter_count()
        steps = max(1, round(tokens / (rows * length)))
    elif first.config.steps is None and device == "cpu":
        steps = _CPU_STEPS
    return {"steps": steps, "batch.rows": rows, "batch.length": length}


def _resized(entry: Entry, flops_per_token: int) -> Entry:
    """The arm at the size at which a token costs it about `flops_per_token`."""

    def miss(attempt: Entry) -> float:
        return abs(attempt.flops_per_token / flops_per_token - 1)

    tried = [entry]
    while not entry.initial and len(tried) < 8 and miss(last := tried[-1]) >= 0.01:
        size = last.spec.parameter_count() * flops_per_token / last.flops_per_token
        tried.append(entry.with_settings({"size": round(size)}))
    best = min(tried, key=miss)
    if miss(best) > 0.05:
        fixed = "; its init fixes the size" * bool(entry.initial)
        raise LongreachError(
            f"no size of {entry.arm} comes within 5% of the first arm's operations{fixed}"
        )
    return best


def _check_task(plan: TaskPlan, entry: Entry) -> None:
    length, task, materials = entry.config.budget.length, plan.task(), entry.materials(plan)
    stages = [n for own in plan.curriculum for n in ([own] if isinstance(own, int) else own)]
    least = min(stages, default=length)
    if uneven := [stage for stage in stages if length % stage]:
        raise LongreachError(f"task.curriculum: {uneven[0]} does not divide batch.length, {length}")
    if uneven := [stage for stage in stages if stage % entry.spec.block_size]:
        raise LongreachError(f"task.curriculum: {uneven[0]} is not a whole number of blocks")
    if (plan.shortest or 0) > least:
        raise LongreachError(f"task.shortest is {plan.shortest}, but examples must fit in {least}")
    check_grid(task, materials, [*plan.lengths, plan.shortest or least], plan.depths)
    check_vocabulary(entry.spec, [task.example(materials, length, key) for key in range(16)])


def _digest(terms: object) -> str:
    return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()[:8]
