"""Compares runs that were trained one by one."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longreach.errors import LongreachError
from longreach.evals.compare.report import OUTPUTS, write_report
from longreach.evals.compare.results import ACCURACY, BITS_PER_BYTE, Comparison, Group
from longreach.evals.compare.runs import Run, read_run
from longreach.train.config import is_incidental

# Fingerprints stand in for these.
_PATHS = ("arch", "tokenizer", "data.path", "data.validation")


def compare_runs(folders: Sequence[Path], out: Path, program: str = "longreach") -> Comparison:
    """Report on run folders, or folders of them. Runs that differ only in seed form one arm."""
    if taken := next((name for name in OUTPUTS if (out / name).exists()), None):
        raise LongreachError(f"{out} already holds {taken}; choose another --out")
    runs = [read_run(path) for path in _run_folders(folders)]
    if len({run.trial.task is None for run in runs}) > 1:
        raise LongreachError("some runs learnt a generated task and others text; compare one kind")
    repeats = defaultdict(list)
    for run in runs:
        repeats[json.dumps(_terms(run), sort_keys=True)].append(run)
    for same in repeats.values():
        _refuse_repeated_seeds(same)
    metric = BITS_PER_BYTE if runs[0].trial.task is None else ACCURACY
    arguments = shlex.join([*map(str, folders), "--out", f"{out.resolve().name}-again"])
    groups, command = _groups(list(repeats.values())), f"{program} compare {arguments}"
    comparison = Comparison("Comparison", metric, groups, command=command)
    out.mkdir(parents=True, exist_ok=True)
    write_report(comparison, out)
    return comparison


def _run_folders(folders: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for folder in folders:
        inside = sorted(identity.parent for identity in folder.glob("**/run.json"))
        if not inside:
            raise LongreachError(f"{folder} is not a run, and holds none")
        found |= {path.resolve(): path for path in inside}
    return list(found.values())


def _terms(run: Run) -> dict[str, Any]:
    """All that two runs must share to be repeats of one another."""
    identity = run.identity
    settings = {
        key: value
        for key, value in run.config.flat().items()
        if not (key in ("seed", *_PATHS) or key.startswith("validation.") or is_incidental(key))
    }
    return settings | {
        "tokenizer": identity.tokenizer_fingerprint[:8],
        "data": (identity.data_fingerprint or "")[:8],
        "data.validation": (identity.validation_fingerprint or "")[:8],
        "task": run.trial.task,
        "spec": identity.spec.model_dump(mode="json"),
    }


def _refuse_repeated_seeds(runs: Sequence[Run]) -> None:
    seen: dict[int, Run] = {}
    for run in runs:
        if (earlier := seen.setdefault(run.config.seed, run)) is not run:
            raise LongreachError(
                f"{earlier.folder} and {run.folder} have the same settings and seed; counting "
                "both would understate the spread, so leave one out"
            )


def _groups(repeats: Sequence[list[Run]]) -> list[Group]:
    """Size is an axis of its own only if every arm was trained at every size."""
    by_size = _named(repeats, [_size(runs[0]) for runs in repeats])
    arms, sizes = {group.arm for group in by_size}, {group.size for group in by_size}
    is_grid = len(sizes) > 1 and len(arms) * len(sizes) == len(by_size)
    # One arm at just two sizes has no scaling law, and is of more use as two arms.
    if is_grid and (len(arms) > 1 or len(sizes) > 2):
        return by_size
    return _named(repeats, [None] * len(repeats))


def _size(run: Run) -> str:
    config = run.config
    return str(config.size or (f"depth {config.depth}" if config.depth else "default size"))


def _named(repeats: Sequence[list[Run]], sizes: Sequence[str | None]) -> list[Group]:
    """Each is named for its architecture, and for the settings in which its namesakes differ."""
    places = [(runs[0].identity.spec.name, size) for runs, size in zip(repeats, sizes, strict=True)]
    terms = [_terms(runs[0]) for runs in repeats]
    groups: list[Group] = []
    for runs, (architecture, size), own in zip(repeats, places, terms, strict=True):
        namesakes = [
            t for t, place in zip(terms, places, strict=True) if place == (architecture, size)
        ]
        marks = [
            f"{key}={value}"
            for key, value in own.items()
            if key not in ("spec", "task") and any(other.get(key) != value for other in namesakes)
        ]
        name = " ".join([architecture, *marks])
        if any((group.arm, group.size) == (name, size) for group in groups):
            name += f" ({runs[0].folder})"
        groups.append(Group(name, size, runs))
    return sorted(groups, key=lambda group: sizes.index(group.size))
