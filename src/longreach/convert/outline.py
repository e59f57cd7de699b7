"""What a conversion will make and cost, and whatever would stop it, before any work is done."""

from typing import NamedTuple

import torch

from longreach.checkpoint.memory import free_bytes
from longreach.checkpoint.weights import StoredWeights
from longreach.convert.config import ConvertConfig, Stage
from longreach.convert.report import check_report
from longreach.errors import LongreachError
from longreach.objectives import objective_for, training_flops
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer
from longreach.train.initial import without_memory
from longreach.train.optimizers import freeze
from longreach.train.teacher import teacher_dtype
from longreach.train.world import World, peak_flops, training_bytes

_CPU = torch.device("cpu")
# The shares of a device's peak that training and writing reach, for the estimate of the time.
_EFFICIENCY = {"cuda": (0.25, 0.035), "cpu": (0.4, 0.15)}


class Outline(NamedTuple):
    """What a conversion will make. Layers still to be `measured` are evenly spaced here."""

    teacher: ModelSpec
    student: ModelSpec
    measured: bool
    stages: dict[Stage, int]
    seconds: float


def outline(
    config: ConvertConfig, weights: StoredWeights, tokenizer: Tokenizer, world: World
) -> Outline:
    weights.stream(_CPU, torch.float32)  # Refuses files that are quantised or do not match.
    teacher, layout, dtype = weights.spec, config.layout, teacher_dtype(config)
    if teacher.objective != "ar":
        raise LongreachError(
            f"{config.teacher.model} is a diffusion model, and cannot be converted"
        )
    stages, student = config.stages(teacher), layout.student(teacher)
    check_report(config, tokenizer)
    rows, length = config.shape
    needed, flops = 0, 0
    for stage, steps in stages.items():
        student = layout.denoiser(student) if stage == "denoise" else student
        objective_for(student, mask_rates=config.diffusion.mask_rates)
        network = without_memory(student)
        freeze(network, config.stage(stage, student, teacher).optimizer)
        needed = max(needed, training_bytes(network, config, world) if steps else 0)
        both = training_flops(student, length, "all-blocks") + teacher.flops_per_token(length // 2)
        flops += steps * rows * length * both
    # The report holds both models, and first weights are made on the host in fp32.
    held = teacher.parameter_count() * dtype.itemsize
    needed = held + max(needed, student.parameter_count() * dtype.itemsize)
    on_host = 4 * (teacher.parameter_count() + student.parameter_count())
    for device, size in (world.device, needed), (_CPU, on_host):
        if size > (room := free_bytes(device)):
            raise LongreachError(
                f"converting {teacher.parameter_count():,} parameters takes at least "
                f"{size / 1e9:,.1f} GB, and {device} has {room / 1e9:,.1f} free"
                + "; shard over more GPUs with system.parallel=fsdp"
                * (device != _CPU)
            )
    training, writing = (
        peak_flops(world.device, dtype) * e for e in _EFFICIENCY[world.device.type]
    )
    written = (config.text.tokens or 0) * teacher.flops_per_token(0)
    seconds = flops / training / world.size + written / writing
    return Outline(teacher, student, bool(layout.unmeasured(teacher)), stages, seconds)
