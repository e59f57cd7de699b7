"""Compares runs that were trained one by one."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longreach.errors import LongreachError
from longreach.evals.compare.report import OUTPUTS, write_report
from longreach.evals.compare.results import ACCURACY, BITS_PER_BYTE, Comparison, Group
from longreach.evals.compare.runs import Run, read_run

# Runs that differ only in these are repeats of one another. Fingerprints stand in for the paths.
_INCIDENTAL = ("seed", "system", "checkpoint", "validation", "tensorboard", "batch.micro_rows")
_PATHS = ("arch", "tokenizer", "data.path", "data.validation")


def compare_runs(folders: Sequence[Path], out: Path, title: str = "Comparison") -> Comparison:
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
    comparison = Comparison(title, metric, _named(list(repeats.values())))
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
    identity = run.identity
    settings = {
        key: value
        for key, value in run.config.flat().items()
        if key not in (*_INCIDENTAL, *_PATHS) and key.partition(".")[0] not in _INCIDENTAL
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


def _named(repeats: Sequence[list[Run]]) -> list[Group]:
    """Each is named for its architecture, and the settings that tell it from its namesakes."""

    def size(runs: list[Run]) -> str:
        config = runs[0].config
        return str(config.size or (f"depth {config.depth}" if config.depth else "default size"))

    def groups(sizes: Sequence[str | None]) -> list[Group]:
        places = [(runs[0].identity.spec.name, s) for runs, s in zip(repeats, sizes, strict=True)]
        named: list[Group] = []
        for runs, place in zip(repeats, places, strict=True):
            own = _terms(runs[0])
            others = [_terms(r[0]) for r, p in zip(repeats, places, strict=True) if p == place]
            keys = [key for key in own if any(other.get(key) != own[key] for other in others)]
            marks = [f"{key}={own[key]}" for key in keys if key not in ("spec", "task")]
            name = " ".join([place[0], *marks])
            if any((group.arm, group.size) == (name, place[1]) for group in named):
                name += f" ({runs[0].folder})"
            named.append(Group(name, place[1], runs))
        return sorted(named, key=lambda group: sizes.index(group.size))

    # Size is an axis of its own only if every arm was trained at every size.
    by_size = groups([size(runs) for runs in repeats])
    arms, sizes = {g.arm for g in by_size}, {g.size for g in by_size}
    is_grid = len(sizes) > 1 and len(arms) * len(sizes) == len(by_size)
    return (
        by_size if is_grid and (len(arms) > 1 or len(sizes) > 2) else groups([None] * len(repeats))
    )
