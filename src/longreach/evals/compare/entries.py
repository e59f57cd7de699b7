"""Puts a plan's arms on equal terms: one corpus, one budget, and matched sizes."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from longreach.api import load
from longreach.data import Corpus, Reading, is_corpus, prepare, read_documents
from longreach.data.vocabulary import tokenizer_for
from longreach.errors import LongreachError
from longreach.evals.accuracy import check_grid
from longreach.evals.compare.plan import Plan, TaskPlan
from longreach.evals.compare.runs import flops_per_trained_token
from longreach.evals.solver import check_vocabulary
from longreach.evals.tasks import Haystack, Materials
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer
from longreach.train import TrainConfig, defaults
from longreach.train.setup import Initial

# Nine tiny runs of this length take about twelve minutes at 2,500 tokens a second.
_CPU_STEPS = 300
_BUDGET_KEYS = ("steps", "batch.rows", "batch.length")


@dataclass(frozen=True)
class Entry:
    """An arm at one size, with all but its seed settled."""

    arm: str
    size: str | None
    config: TrainConfig
    spec: ModelSpec
    tokenizer: Tokenizer

    def folder_name(self, seed: int, rate: float | None) -> str:
        """Readable, safe whatever the arm is called, and different whenever the run would be."""
        given = self.config.flat(given_only=True)
        given["data.path"] = Path(self.config.data.path).name
        terms = {key: value for key, value in given.items() if not key.startswith("system.")}
        parts = [self.arm[-40:], self.size, f"lr{rate:g}" if rate else None, f"seed{seed}"]
        words = re.sub(r"[^A-Za-z0-9.+]+", "-", "-".join(filter(None, parts))).strip("-.")
        return f"{words}-{_digest([self.arm, rate, terms, self.spec.model_dump(mode='json')])}"


class _Arm(NamedTuple):
    config: TrainConfig
    tokenizer: Tokenizer
    initial: ModelSpec | None
    corpus_tokens: int | None = None

    def with_settings(self, settings: dict[str, Any]) -> "_Arm":
        return self._replace(config=self.config.overridden(settings))

    def spec(self) -> ModelSpec:
        return defaults.model_spec(self.config, self.tokenizer.size, self.initial)


def settle(plan: Plan, data_folder: Path, device: str) -> list[Entry]:
    """The first arm decides what the plan leaves open, and the others follow it."""
    arms = {name: _arm(plan.config(name), plan.task is None, data_folder) for name in plan.arms}
    entries = []
    for size in plan.sizes or [None]:
        sized = {n: arm.with_settings({"size": size}) if size else arm for n, arm in arms.items()}
        first = next(iter(sized.values()))
        budget = _budget(plan, first, device)
        for name, arm in sized.items():
            given = arm.config.flat()
            arm = arm.with_settings({k: v for k, v in budget.items() if given[k] is None})
            if plan.match == "flops":
                arm = _with_flops_of(first, arm, budget["batch.length"], name)
            spec = arm.spec()
            defaults.resolved(arm.config, spec, device, None, False)  # Refuses impossible shapes.
            if plan.task is not None:
                _check_task(plan.task, arm, spec)
            label = None if size is None else str(size)
            entries.append(Entry(name, label, arm.config, spec, arm.tokenizer))
    return entries


def initial_model(config: TrainConfig) -> Initial:
    model = load(str(config.init), dtype="float32", tokenizer=config.tokenizer)
    return model.network, model.tokenizer


def materials_for(task: TaskPlan, tokenizer: Tokenizer) -> Materials:
    if task.haystack is None:
        return Materials(tokenizer)
    return Materials(tokenizer, Haystack.of_text(read_documents(task.haystack)))


def _arm(config: TrainConfig, on_text: bool, data_folder: Path) -> _Arm:
    """Arms that read the same text with the same tokenizer share one prepared corpus."""
    data, initial = config.data, initial_model(config) if config.init else None
    reading = Reading(field=data.field, encoding=data.encoding)
    start = initial[0].spec if initial else None

    def tokenizer() -> Tokenizer:
        if initial:
            return initial[1]
        return tokenizer_for(config.tokenizer or "bytes", data.path, reading)

    if not on_text:
        return _Arm(config, tokenizer(), start)
    if not (data.held_out or data.validation):
        raise LongreachError("a comparison needs held-out text: data.held_out cannot be 0")
    if not is_corpus(data.path):
        source = data.model_dump(exclude={"held_out", "validation"})
        folder = data_folder / _digest([source, config.tokenizer, config.init])
        if not is_corpus(folder):
            prepare(data.path, folder, tokenizer(), reading, max_tokens=data.max_tokens)
        config = config.overridden({"data.path": str(folder), "data.max_tokens": None})
    corpus = Corpus(Path(config.data.path))
    return _Arm(config, corpus.tokenizer(), start, corpus.manifest.tokens)


def _budget(plan: Plan, first: _Arm, device: str) -> dict[str, int]:
    spec = first.spec()
    chosen = defaults.resolved(first.config, spec, device, first.corpus_tokens, False).flat()
    if plan.tokens_per_parameter:
        tokens = plan.tokens_per_parameter * spec.parameter_count()
        chosen["steps"] = max(1, round(tokens / (chosen["batch.rows"] * chosen["batch.length"])))
    elif first.config.steps is None and device == "cpu":
        chosen["steps"] = _CPU_STEPS
    return {key: chosen[key] for key in _BUDGET_KEYS}


def _with_flops_of(first: _Arm, arm: _Arm, length: int, name: str) -> _Arm:
    """The size at which a token costs what it costs the first arm, so both see the same data."""
    target = flops_per_trained_token(first.spec(), first.config, length)
    tried: list[tuple[float, _Arm]] = []
    for _ in range(8):
        spec = arm.spec()
        share = flops_per_trained_token(spec, arm.config, length) / target
        tried.append((abs(share - 1), arm))
        if abs(share - 1) < 0.01:
            break
        arm = arm.with_settings({"size": round(spec.parameter_count() / share)})
    miss, best = min(tried, key=lambda attempt: attempt[0])
    if miss > 0.05:
        raise LongreachError(f"no size of {name} comes within 5% of the first arm's operations")
    return best


def _check_task(plan: TaskPlan, arm: _Arm, spec: ModelSpec) -> None:
    length, task = arm.config.batch.length or 0, plan.task()
    if (plan.shortest or 0) > length:
        raise LongreachError(f"task.shortest is {plan.shortest}, more than batch.length, {length}")
    materials = materials_for(plan, arm.tokenizer)
    check_grid(task, materials, [*plan.lengths, plan.shortest or length], plan.depths)
    check_vocabulary(spec, [task.example(materials, length, key) for key in range(16)])


def _digest(terms: object) -> str:
    return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()[:8]
