"""Block diffusion's loss, from every block at once or from one block a document.

    −log p(x) ≤ Σ_b E[ℓ_b]        ℓ_b scores noised block b given the clean blocks before it

    objective         fed, for K blocks of G tokens              scored    loss
    single-frontier   clean, one noised block b, masks: K G      G rows    K ℓ_b
    all-blocks        K clean blocks, then K noised: 2 K G       K G rows  Σ_b ℓ_b

`noise` defines ℓ_b. Both objectives noise a block alike, so the all-blocks loss of a document is
exactly the mean of its single-frontier losses over the choice of frontier.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.errors import LongreachError
from longreach.objectives.noise import Draw, as_seeds, mask_weights, spread_levels, uniform
from longreach.objectives.objective import Batch, ModelInputs, Objective
from longreach.state.step import Rows, Sequences, Step


class Blocks(NamedTuple):
    """Documents cut into blocks. The first three fields are (blocks, size)."""

    clean: ndarray
    noised: ndarray
    weights: ndarray
    document: ndarray
    """The document of each block."""
    counts: ndarray
    """The blocks of each document."""


@dataclass(frozen=True)
class BlockDiffusion(Objective):
    """What both objectives share: cutting documents into blocks, and noising those.

    A document that ends with `eos_id` has its last block filled with more of it, noised and scored
    like the rest. Masks there would give the ending away, and teach the model that visible tokens
    followed by masks mean the end, which is how every prompt looks. A piece that was merely cut off
    is filled with unscored masks.

    The masked share of a block is drawn from `mask_rates`. Only (0, 1) gives a bound.
    """

    block_size: int
    mask_id: int
    eos_id: int | None = None
    mask_rates: tuple[float, float] = (0.0, 1.0)

    upper_bound = True

    def for_validation(self) -> Objective:
        return AllBlocks(self.block_size, self.mask_id, self.eos_id)

    def blocks(self, batch: Batch) -> Blocks:
        if batch.labels and not all(map(torch.equal, batch.labels, batch.documents)):
            raise LongreachError(
                "diffusion predicts the tokens that it masks, so each label must be its own "
                "position's id or -100; do not shift the labels"
            )
        size = self.block_size
        tokens = torch.cat(list(batch.documents)).long().numpy()
        lengths = np.array([len(document) for document in batch.documents])
        counts = -(-lengths // size)
        document = np.repeat(np.arange(len(counts)), counts)
        index = np.arange(len(document)) - (counts.cumsum() - counts)[document]

        # Places past a document's end read its last token.
        end = lengths.cumsum()[document, None]
        place = end - lengths[document, None] + index[:, None] * size + np.arange(size)
        source = np.minimum(place, end - 1)
        cut_off = (place >= end) & (tokens[source] != self.eos_id)
        clean = np.where(cut_off, self.mask_id, tokens[source])
        scored = ~cut_off
        if batch.scored is not None:
            scored &= torch.cat(list(batch.scored)).bool().numpy()[source]

        seeds = as_seeds(batch.seeds)[document]
        low, high = self.mask_rates
        rates = low + (high - low) * spread_levels(seeds, index)
        masked_counts = np.ceil(rates * scored.sum(1)).clip(min=1)
        weights = mask_weights(scored, masked_counts, seeds, index)
        return Blocks(clean, np.where(weights > 0, self.mask_id, clean), weights, document, counts)


class AllBlocks(BlockDiffusion):
    """Every block is scored in one pass, by a clean stream and a noised one that looks into it."""

    def collate(self, batch: Batch, device: torch.device) -> ModelInputs:
        blocks, size = self.blocks(batch), self.block_size
        sequences = Sequences.of_lengths((blocks.counts * size).tolist(), device)
        step = Step.clean_and_noised(sequences, blocks.clean.size, size)
        ids = np.stack([blocks.clean, blocks.noised])
        return _inputs(ids, step, blocks.clean, blocks.weights)


class SingleFrontier(BlockDiffusion):
    """The paper's objective: a clean prefix, one noised block that is scored, a masked future."""

    def collate(self, batch: Batch, device: torch.device) -> ModelInputs:
        blocks, size = self.blocks(batch), self.block_size
        # The frontier is one of a document's blocks that score anything, and stands for them all.
        candidates = np.flatnonzero(blocks.weights.any(1))
        if not len(candidates):  # The first block, with no weight, so that every layer has rows.
            candidates = np.array([0])
        choices = np.bincount(blocks.document[candidates], minlength=len(blocks.counts))
        drawn = (uniform(as_seeds(batch.seeds), Draw.FRONTIER) * choices).astype(np.int64)
        chosen = choices > 0
        frontiers = candidates[(choices.cumsum() - choices + drawn)[chosen]]

        frontier_of = np.full(len(choices), len(blocks.clean))
        frontier_of[chosen] = frontiers
        future = np.arange(len(blocks.clean)) > frontier_of[blocks.document]
        ids = np.where(future[:, None], self.mask_id, blocks.clean)
        ids[frontiers] = blocks.noised[frontiers]

        sequences = Sequences.of_lengths((blocks.counts * size).tolist(), device)
        rows = Rows(
            _flat(frontiers[:, None] * size + np.arange(size), device),
            Sequences.of_lengths((chosen * size).tolist(), device),
        )
        step = Step.whole(sequences, ids.size, size, rows)
        weights = blocks.weights[frontiers] * choices[chosen, None]
        return _inputs(ids, step, blocks.clean[frontiers], weights)


def _inputs(ids: ndarray, step: Step, targets: ndarray, weights: ndarray) -> ModelInputs:
    device = step.positions.device
    # The head has no row for the mask, which an unscored place may hold.
    targets, weights = np.where(weights > 0, targets, 0), weights.astype(np.float32)
    return ModelInputs(_flat(ids, device), step, _flat(targets, device), _flat(weights, device))


def _flat(array: ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array.reshape(-1)).to(device, non_blocking=True)
