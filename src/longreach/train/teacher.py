"""A run's teacher: whether it suits the student, and the objective that learns from it."""

import torch

from longreach.checkpoint.adapters import weights_checksum
from longreach.errors import LongreachError
from longreach.interop.loading import open_model
from longreach.network import Network
from longreach.objectives import Objective
from longreach.objectives.distillation import Alignment, Distillation, new_mixers
from longreach.source import open_source
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer
from longreach.train.config import Teacher, TrainConfig
from longreach.train.run import RunIdentity, TrainingRun


def teacher_spec(
    settings: Teacher, student: ModelSpec, tokenizer: Tokenizer, own: Objective
) -> ModelSpec | None:
    """The architecture of a teacher that suits the student. Its weights are not read."""
    if settings.model is None:
        return None
    weights, theirs = open_model(settings.model)
    if theirs.fingerprint != tokenizer.fingerprint:
        raise LongreachError(
            f"the teacher {settings.model} has another tokenizer than the student, so their ids "
            f"mean different things; train a new model with --tokenizer {settings.model}"
        )
    (Alignment if settings.match == "mixers" else Distillation).check(student, weights.spec, own)
    return weights.spec


def with_same_teacher(run: TrainingRun) -> RunIdentity:
    """The run's identity with its teacher's checksum, which must be any that it already has."""
    name, known = run.config.teacher.model, run.identity.teacher_checksum
    if name is None:
        return run.identity
    try:
        found = weights_checksum(open_source(name))
        if known not in (None, found):
            raise LongreachError(f"{name} has other weights")
    except LongreachError as error:
        raise LongreachError(
            f"{run.folder.path} needs the teacher that it started with, but {error}; if that is "
            "elsewhere, name its place with --teacher"
        ) from None
    return run.identity.replace(teacher_checksum=found)


def teacher_dtype(config: TrainConfig) -> torch.dtype:
    return torch.float32 if config.system.precision == "fp32" else torch.bfloat16


def freeze_untaught(network: Network, teacher: ModelSpec | None, settings: Teacher) -> None:
    """When mixers are matched, no gradient reaches any other weight."""
    if teacher is not None and settings.match == "mixers":
        taught = tuple(f"blocks.{index}.mixer." for index in new_mixers(network.spec, teacher))
        for name, weight in network.named_parameters():
            weight.requires_grad &= name.startswith(taught)


def taught(own: Objective, config: TrainConfig, device: torch.device) -> Objective:
    """`own`, or its form that learns from the run's teacher, which every rank holds whole."""
    settings = config.teacher
    if settings.model is None:
        return own
    teacher = open_model(settings.model)[0].network(device, teacher_dtype(config))
    teacher.eval().requires_grad_(False)
    if settings.match == "mixers":
        return Alignment(own, teacher)
    return Distillation(own, teacher, settings.share)
