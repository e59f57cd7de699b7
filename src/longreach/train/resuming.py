"""Continues a run under new settings, in its own folder or in a copy."""

import shutil
from pathlib import Path
from typing import Any

from longreach.data import Corpus, is_corpus
from longreach.data.stored import new_folder
from longreach.errors import LongreachError
from longreach.train import checkpoints
from longreach.train.config import TrainConfig
from longreach.train.folder import RunFolder
from longreach.train.results import Observer
from longreach.train.run import open_run

# A resumed run may change these. The rest fix the model and the order of the data.
_CHANGEABLE = {
    "steps",
    "batch.micro_rows",
    "optimizer",
    "schedule",
    "validation",
    "checkpoint",
    "system",
    "tensorboard",
}


def reconciled(folder: RunFolder, config: TrainConfig, observer: Observer) -> TrainConfig:
    """The saved config with the values that `config` sets, if the run can change them."""
    if not folder.holds_run:
        raise LongreachError(f"{folder.path} holds no run to continue")
    saved, given = folder.read_config(), config.with_absolute_paths().given()
    before = saved.flat()
    if given.get("steps", saved.steps) != saved.steps:
        # The warm-up is stored as a share of the steps, and should last as many as before.
        warmup_steps = round((saved.schedule.warmup or 0) * saved.budget.steps)
        given.setdefault("schedule.warmup", float(f"{min(warmup_steps / given['steps'], 1):.6g}"))
    changes = {key: value for key, value in given.items() if before.get(key) != value}
    for key, value in changes.items():
        if not (_CHANGEABLE & {key, key.partition(".")[0]} or _same_corpus(folder, key, value)):
            raise LongreachError(
                f"{folder.path} was started with {key} {before.get(key)!r:.80}, and cannot resume "
                f"with {value!r:.80}; leave it out, or start a new run with --init"
            )
    for key, value in changes.items():
        observer.note(f"{key} changes from {before[key]} to {value}")
    return saved.overridden(changes)


def copy_run(origin: RunFolder, target: Path, config: TrainConfig) -> None:
    """Copy what `origin` needs to go on under `config`, once that is known to be possible."""
    if open_run(origin, config).text is None:
        raise LongreachError(f"{origin.path} learnt a generated task, which only compare can train")
    last, _ = checkpoints.latest(origin, config.budget.steps)
    # Metrics come after the checkpoint, so they reach its step even if `origin` is still training.
    entries = [last, origin.metrics, origin.identity, origin.config, origin.tokenizer]
    with new_folder(target) as partial:
        for entry in (*entries, origin.corpus, origin.validation):
            if entry is not None and entry.exists():
                copy = shutil.copytree if entry.is_dir() else shutil.copy
                copy(entry, partial / entry.relative_to(origin.path))


def _same_corpus(folder: RunFolder, key: str, value: Any) -> bool:
    """Whether a changed data path leads to the tokens that the run has always read."""
    identity = folder.read_identity()
    fingerprints = {
        "data.path": identity.data_fingerprint,
        "data.validation": identity.validation_fingerprint,
    }
    return (
        key in fingerprints
        and is_corpus(value)
        and Corpus(Path(value)).manifest.fingerprint == fingerprints[key]
    )
