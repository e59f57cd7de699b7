"""Rows of a corpus as an objective's batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from longreach.data.corpus import Corpus
from longreach.data.packing import Span, mix
from longreach.objectives import Batch, Objective
from longreach.text import Tokenizer

Batches = Callable[[range], Batch]
"""The batch that holds some of a run's rows, a pure function of their numbers.

Step s has the rows from s × `batch.rows` on, however many ranks and micro-batches share them.
"""


def corpus_batches(
    corpus: Corpus,
    row_spans: Callable[[int], list[Span]],
    tokenizer: Tokenizer,
    objective: Objective,
    seed: int,
) -> Batches:
    """Each piece of a document is a sequence of its own, after a lead that is never scored.

    The lead is the tokenizer's prefix where a document begins, if it has one, and otherwise the
    tokens before the piece that the objective needs.
    """
    overlap, prefix = objective.overlap, tokenizer.prefix_ids

    def led(start: int, end: int) -> Tensor:
        if prefix and corpus.begins_document(start):
            return torch.from_numpy(np.concatenate([prefix, corpus.read(start, end)]))
        return torch.from_numpy(corpus.read(start - overlap, end))

    def batch(rows: range) -> Batch:
        pieces = [(row, start, end) for row in rows for start, end in row_spans(row)]
        documents = [led(start, end) for _, start, end in pieces]
        seeds = [mix(seed, "noise", row, start) for row, start, _ in pieces]
        if len(prefix) <= overlap:
            return Batch(documents, seeds)
        scored = [
            torch.arange(len(ids)) >= len(ids) - (end - start)
            for ids, (_, start, end) in zip(documents, pieces, strict=True)
        ]
        return Batch(documents, seeds, scored)

    return batch
