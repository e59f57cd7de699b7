"""Losses against a frozen teacher: its next-token distribution, or what each of its mixers adds.

    logits    Σ_tokens λ KL(teacher ‖ student) − (1 − λ) log student(token)
    mixers    Σ_tokens mean over blocks of ‖F(x) − F_teacher(x)‖² / mean ‖F_teacher(x)‖²

In the second, x is the teacher's own stream, so all mixers learn at once and apart from each other.
Its inner mean is over a document, so that no split of a batch changes it.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.block import Block, Stream
from longreach.objectives.block_diffusion import SingleFrontier
from longreach.objectives.objective import Batch, Loss, ModelInputs, Objective
from longreach.ops.cross_entropy import SoftTargets
from longreach.spec.model import ModelSpec
from longreach.state.step import Step


@dataclass
class Taught(Objective):
    """The batches and the held-out loss are those of the student's `own` objective."""

    own: Objective
    teacher: Network

    def __post_init__(self) -> None:
        self.overlap = self.own.overlap

    def collate(self, batch: Batch, device: torch.device) -> ModelInputs:
        return self.own.collate(batch, device)

    def for_validation(self) -> Objective:
        return self.own.for_validation()


@dataclass
class Distillation(Taught):
    """`share` is λ. An autoregressive teacher also serves a diffusion student.

    Given what that student sees, the teacher's p(xᵢ | x₍<ᵢ₎) averages to the right target only if
    it sees nothing after i. So λ is 0 at a mask that a visible token of its block follows.
    """

    share: float = 1.0

    @staticmethod
    def check(student: ModelSpec, teacher: ModelSpec, own: Objective) -> None:
        if teacher.objective == "diffusion" and teacher.block_size != student.block_size:
            raise LongreachError(
                f"the teacher denoises blocks of {teacher.block_size}, so it can only teach a "
                "diffusion model with the same blocks"
            )
        if teacher.objective == "diffusion" and teacher.mask_token_id != student.mask_token_id:
            raise LongreachError("the teacher and the student have different ids for the mask")
        if teacher.objective == "ar" and isinstance(own, SingleFrontier):
            raise LongreachError("an autoregressive teacher needs diffusion.form: all-blocks")

    def loss(self, network: Network, inputs: ModelInputs) -> Loss:
        teacher, shares = self.teacher, torch.full_like(inputs.weights, self.share)
        known = min(network.spec.output_vocab_size, teacher.spec.output_vocab_size)
        with torch.no_grad():
            if teacher.spec.objective == network.spec.objective:
                taught = teacher(inputs.ids, inputs.step).hidden
            else:
                taught, sound = self._left_to_right(inputs, cast(int, network.spec.mask_token_id))
                shares *= sound
        soft = SoftTargets(lambda rows: teacher.logits(rows)[:, :known], taught, shares)
        hidden, reports = network(inputs.ids, inputs.step)
        return Loss(*network.cross_entropy(hidden, inputs.targets, inputs.weights, soft), reports)

    def _left_to_right(self, inputs: ModelInputs, mask_id: int) -> tuple[Tensor, Tensor]:
        """The teacher's row that predicts each noised token, and whether it may be the target."""
        (clean, noised), step = inputs.ids.chunk(2), inputs.step
        positions = step.positions[: len(clean)]
        # Masks in the clean stream only fill a document's last block, where they teach nothing.
        clean = clean.where(clean != mask_id, 0)
        hidden = self.teacher(clean, Step(step.sequences, positions)).hidden
        visible = (noised != mask_id).view(-1, step.block_size)
        unfollowed = visible.flip(1).cumsum(1).flip(1).flatten() == 0
        return hidden.roll(1, 0), unfollowed & (positions > 0)


class Alignment(Taught):
    """Only the mixers that differ from the teacher's learn."""

    @staticmethod
    def check(student: ModelSpec, teacher: ModelSpec, own: Objective) -> None:
        if "diffusion" in (student.objective, teacher.objective):
            raise LongreachError("mixers can only be matched between autoregressive models")
        if (student.width, student.depth) != (teacher.width, teacher.depth):
            raise LongreachError("to match mixers, the teacher needs the student's width and depth")
        if not new_mixers(student, teacher):
            raise LongreachError("every mixer is the teacher's, so there is none to match")

    def loss(self, network: Network, inputs: ModelInputs) -> Loss:
        step, changed = inputs.step, new_mixers(network.spec, self.teacher.spec)
        # A sequence's first token has huge activations, which would drown all others.
        weights = inputs.weights * (step.positions > 0)
        counts = inputs.by_document(weights).clamp(min=1)
        document, shared, errors = step.sequences.locate(step.tokens)[0], dict[str, Any](), []
        streams = block_streams(self.teacher, inputs.ids, step)
        multiplier, sites = network.norm.multiplier, network.spec.sites()
        for (before, after), (spec, site) in zip(streams[: changed[-1] + 1], sites, strict=False):
            block, new = cast(Block, network.blocks[site.index]), site.index in changed
            exports = any(layer.exports(site) for layer in spec.layers().values())
            if block.mixer is None or not (new or exports):
                continue
            block.mixer.prepare(network.like, step, None)
            ours, _ = block(before._replace(shared=shared), step, {}, None)
            shared = ours.shared
            if new:
                # A feed-forward layer's norm has already added the mixer's update.
                start = before.summed(multiplier)
                target, found = (
                    stream.residual if block.ffn else stream.summed(multiplier)
                    for stream in (after, ours)
                )
                sizes = inputs.by_document((target - start).square().sum(1) * weights) / counts
                size = sizes.float().clamp(min=1e-12)[document]
                errors.append((found - target).square().sum(1) / size)
        terms = torch.stack(errors).mean(0) * weights
        return Loss(terms.sum(), terms.detach(), {})


def new_mixers(student: ModelSpec, teacher: ModelSpec) -> list[int]:
    """The blocks in which the student has another mixer than the teacher."""
    pairs = enumerate(zip(student.blocks, teacher.blocks, strict=True))
    return [index for index, (ours, theirs) in pairs if ours.mixer and ours.mixer != theirs.mixer]


@torch.no_grad()
def block_streams(network: Network, ids: Tensor, step: Step) -> list[tuple[Stream, Stream]]:
    """What goes into each block, and what comes out."""
    streams: list[tuple[Stream, Stream]] = []
    with ExitStack() as hooks:
        for block in network.blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda _, x, y: streams.append((x[0], y[0])))
            )
        network(ids, replace(step, wanted=None))
    return streams
