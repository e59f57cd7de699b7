"""Copies of a run's metrics, for TensorBoard and for Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

from longreach.errors import LongreachError
from longreach.train.config import TrainConfig
from longreach.train.run import TrainingRun

Tracker = Callable[[dict[str, Any]], None]
"""Takes a line of metrics.jsonl."""


def require_trackers(config: TrainConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and find_spec(name) is None:
            raise LongreachError(f"{name} is not installed; run `pip install 'longreach[track]'`")


def open_trackers(run: TrainingRun, step: int, stack: ExitStack) -> list[Tracker]:
    """Those that the config asks for, to go on after `step`. The stack closes them."""
    asked = {_tensorboard: run.config.tensorboard, _wandb: run.config.wandb}
    return [stack.enter_context(tracker(run, step)) for tracker, on in asked.items() if on]


def _scalars(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name.removesuffix('_by_source')}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield prefix + name, value


@contextmanager
def _tensorboard(run: TrainingRun, step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log(metrics: dict[str, Any]) -> None:
        for name, value in _scalars(metrics):
            if isinstance(value, float):
                board.add_scalar(name, value, metrics["step"])

    with SummaryWriter(str(run.folder.tensorboard), purge_step=step + 1) as board:
        yield log


@contextmanager
def _wandb(run: TrainingRun, step: int) -> Iterator[Tracker]:
    """The folder keeps an id, so that a resumed run goes on in the same charts."""
    import wandb

    kept, project = run.folder.wandb / "id", run.config.wandb
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(uuid4().hex)
    try:
        tracked = wandb.init(
            project=project if isinstance(project, str) else None,
            name=run.folder.path.resolve().name,
            id=kept.read_text().strip(),
            dir=run.folder.path,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise LongreachError(
            f"wandb: {error}; with WANDB_MODE=offline it needs no account"
        ) from None
    with tracked:
        tracked.config.update(run.config.model_dump(mode="json"), allow_val_change=True)
        # wandb's own counter cannot go back, as a run does to its last checkpoint.
        tracked.define_metric("*", step_metric="step")
        yield lambda metrics: tracked.log(dict(_scalars(metrics)))
