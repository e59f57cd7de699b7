"""What a comparison was measured on, and how to measure it again."""

import shlex
from collections import Counter
from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import Any

import yaml

from longreach.errors import LongreachError
from longreach.evals.compare.plan import PLAN, Plan
from longreach.evals.compare.runs import Run
from longreach.text import ByteTokenizer, load_tokenizer
from longreach.train.config import dotted_keys
from longreach.train.run import RunFolder, open_run

_FLAGS = {"data.path": "--data", "tokenizer": "--tokenizer", "steps": "--steps"}


def shape(run: Run) -> dict[str, Any]:
    """`layers` counts the layers by their descriptions."""
    spec = run.identity.spec
    layers = Counter(layer.describe() for block in spec.blocks for layer in block.layers().values())
    return {
        "architecture": spec.name,
        "width": spec.width,
        "depth": spec.depth,
        "vocab_size": spec.vocab_size,
        "layers": dict(layers),
    }


def setup(runs: Sequence[Run], tokenizer_name: str | None) -> dict[str, Any]:
    """The text or task, the tokenizer, the test and the budget of one arm's seeds."""
    run, devices = runs[0], {each.trial.device for each in runs}
    folder, identity, config = RunFolder(run.folder), run.identity, run.config
    tokenizer = load_tokenizer(folder.tokenizer)
    usual = "bytes" if isinstance(tokenizer, ByteTokenizer) else "the prepared text's"
    name = tokenizer_name or config.tokenizer or config.init or usual
    return {
        "sources": _sources(run),
        "data_fingerprint": identity.data_fingerprint,
        "task": run.trial.task,
        "tokenizer": {"name": name, "size": tokenizer.size, "fingerprint": tokenizer.fingerprint},
        "held_out": run.held_out
        and run.held_out.model_dump(include={"tokens", "bytes", "available_tokens"}),
        **config.budget._asdict(),
        "precision": config.system.precision,
        "device": " and ".join(sorted(filter(None, devices))) or None,
    }


def _sources(run: Run) -> list[str]:
    try:
        text = open_run(RunFolder(run.folder)).text
    except LongreachError:  # The scores stand without the text.
        return [f"{run.config.data.path} (no longer there, or changed since)"]
    return text.describe(run.tokens) if text else []


def repeat_arguments(plan: Plan, out: Path) -> str:
    """Those of `longreach compare`: options if they can say all of the plan, or else its file."""
    again = ["--out", f"{out.resolve().name}-again"]
    options = {"arms", "train", "sizes", "match", "seeds", "learning_rates", "widen", "task"}
    only_options = plan.model_dump(exclude_defaults=True).keys() <= options
    plain_arms = all(
        "," not in arm
        and (own == {"arch": arm} or not (own or plan.train.keys() & {"arch", "init"}))
        for arm, own in plan.arms.items()
    )
    task = plan.task.model_dump(exclude_defaults=True) if plan.task else {}
    if not (only_options and plain_arms and task.keys() <= {"name", "haystack"}):
        return shlex.join(["compare", str(out / PLAN), *again])
    flags = {
        "--arch": ",".join(plan.arms),
        "--size": ",".join(map(str, plan.sizes)),
        "--match": plan.match if plan.match == "flops" else None,
        "--seeds": plan.seeds,
        "--learning-rates": ",".join(map(str, plan.learning_rates)),
        "--widen": plan.widen if plan.learning_rates else None,
        "--task": task.get("name"),
        "--data": task.get("haystack"),
    }
    words = [word for pair in flags.items() if pair[1] not in (None, "") for word in pair]
    for key, value in dotted_keys(plan.train).items():
        if key in _FLAGS and isinstance(value, str | int):
            words += [_FLAGS[key], value]
        else:
            words += ["--set", f"{key}={_as_yaml(value)}"]
    return shlex.join(["compare", *map(str, words), *again])


def _as_yaml(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=inf).strip()[1:-1]
