"""A run's text: sources are prepared in its folder, opened from there, and made into batches."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from longreach.data import Corpus, is_corpus, prepare, tokenizer_for
from longreach.data.corpus import Span
from longreach.data.mixture import MixedRows, Mixture
from longreach.data.packing import Part, Split, mix, split, whole
from longreach.data.settings import Data, Source
from longreach.errors import LongreachError
from longreach.objectives import Batch, Objective
from longreach.text import Tokenizer

if TYPE_CHECKING:
    from longreach.train.config import TrainConfig
    from longreach.train.run import RunFolder, TrainingRun

Batches = Callable[[range], Batch]
"""The batch that holds some of a run's rows, a pure function of their numbers.

Step s has the rows from s × `batch.rows` on, however many ranks and micro-batches share them.
"""


def prepared_sources(data: Data) -> list[Corpus]:
    return [Corpus(Path(source.path)) for source in data.sources if is_corpus(source.path)]


def sources_tokenizer(name: str | None, data: Data) -> Tokenizer:
    """The one named, or that of a prepared corpus, or bytes."""
    for corpus in prepared_sources(data)[:1]:
        own = corpus.tokenizer()
        if name in (None, f"bpe:{own.size}"):
            return own
        if name and name.startswith("bpe:"):
            raise _other_tokenizer(corpus)
    first, *others = ((source.path, source) for source in data.sources)
    return tokenizer_for(name or "bytes", *first, others)


def prepare_sources(
    data: Data,
    folder: "RunFolder",
    tokenizer: Tokenizer,
    length: int,
    progress: Callable[[int], None],
) -> tuple[int, str, str | None]:
    """Tokenise the raw sources into `folder`.

    Returns the number of tokens to train on, and the fingerprints that `open_sources` takes.
    """

    def corpus(source: Source, path: str, own: Path, limit: int | None = None) -> Corpus:
        if not is_corpus(path):
            return prepare(path, own, tokenizer, source, max_tokens=limit, progress=progress)
        found = Corpus(Path(path))
        if found.manifest.tokenizer_fingerprint != tokenizer.fingerprint:
            raise _other_tokenizer(found)
        if limit:
            raise LongreachError(f"{path} is already prepared, so data.max_tokens cannot apply")
        return found

    tokens, trained, tested = 0, [], []
    for source, own, own_validation in _places(data, folder):
        training = corpus(source, source.path, own, source.max_tokens)
        held = corpus(source, source.validation, own_validation) if source.validation else None
        count = _split(source, training, held).training.tokens
        if count < length:
            raise LongreachError(
                f"{training.manifest.source} is too short: it has {count:,} tokens to train on, "
                f"and one row takes {length:,}; give more text, or lower batch.length"
            )
        tokens += count
        trained.append(training.manifest.fingerprint)
        tested.append(held.manifest.fingerprint if held else "")
    return tokens, ",".join(trained), ",".join(tested) if any(tested) else None


def open_sources(
    data: Data, folder: "RunFolder", trained: str | None, tested: str | None
) -> Mixture | None:
    """The text of a run that was started with these fingerprints, if it has any."""

    def corpus(source: str | None, own: Path, fingerprint: str) -> Corpus:
        path = own if own.exists() else Path(source or own)
        if not path.exists():
            raise LongreachError(
                f"{folder.path} was trained on {path}, which is gone; if it has moved, name its "
                "new place with --data"
            )
        found = Corpus(path)
        if found.manifest.fingerprint != fingerprint:
            raise LongreachError(f"{path} is not the corpus that the run was started with")
        return found

    if trained is None:
        return None
    known = list(
        zip(trained.split(","), (tested or "," * trained.count(",")).split(","), strict=True)
    )
    if len(known) != len(data.sources):
        raise LongreachError(f"{folder.path} was started with {len(known)} sources")
    splits = []
    for (source, own, own_held), (first, second) in zip(_places(data, folder), known, strict=True):
        held = corpus(source.validation, own_held, second) if second else None
        splits.append(_split(source, corpus(source.path, own, first), held))
    return Mixture(dict(zip(data.names, splits, strict=True)), data.weights)


def has_moved(
    folder: "RunFolder", saved: "TrainConfig", changes: Mapping[str, Any], key: str
) -> bool:
    """Whether the change of `key` only names a new place for the text that the run has read."""
    if key not in ("data.path", "data.validation"):
        return False
    value = changes[key]
    if not (isinstance(value, str) and is_corpus(value)):
        return False
    identity = folder.read_identity()
    known = identity.data_fingerprint if key == "data.path" else identity.validation_fingerprint
    return Corpus(Path(value)).manifest.fingerprint == known


def _places(data: Data, folder: "RunFolder") -> Iterator[tuple[Source, Path, Path]]:
    """Each source, and where the run keeps the tokens of its text and its validation text."""
    sources = data.sources
    for number, source in enumerate(sources, 1):
        inner = str(number) if len(sources) > 1 else ""
        yield source, folder.corpus / inner, folder.validation / inner


def _split(source: Source, training: Corpus, validation: Corpus | None) -> Split:
    if validation is not None:
        return Split(whole(training), whole(validation), str(source.validation))
    if not source.held_out:
        return Split(whole(training), Part(training, []), "nothing")
    return split(training, source.held_out)


def _other_tokenizer(corpus: Corpus) -> LongreachError:
    return LongreachError(
        f"{corpus.folder} was prepared with another tokenizer than this run's, one of "
        f"{corpus.tokenizer().size:,} ids; use that one, or prepare the text again"
    )


def training_batches(run: "TrainingRun", objective: Objective) -> Batches:
    assert run.text is not None
    rows = MixedRows(run.text, run.config.budget.length, run.config.seed)
    return corpus_batches(rows, run.tokenizer, objective, run.config.seed)


def corpus_batches(
    row_spans: Callable[[int], tuple[Corpus, list[Span]]],
    tokenizer: Tokenizer,
    objective: Objective,
    seed: int,
) -> Batches:
    """Each piece of a document is a sequence of its own, after a lead that is never scored.

    The lead is the tokenizer's prefix where a document begins, if it has one, and otherwise the
    tokens before the piece that the objective needs.
    """
    overlap, prefix = objective.overlap, tokenizer.prefix_ids

    def led(corpus: Corpus, start: int, end: int) -> Tensor:
        if prefix and corpus.begins_document(start):
            return torch.from_numpy(np.concatenate([prefix, corpus.read(start, end)]))
        return torch.from_numpy(corpus.read(start - overlap, end))

    def batch(rows: range) -> Batch:
        pieces, seeds = [], []
        for row in rows:
            corpus, spans = row_spans(row)
            pieces += [(corpus, start, end) for start, end in spans]
            seeds += [mix(seed, "noise", row, start) for start, _ in spans]
        documents = [led(*piece) for piece in pieces]
        if len(prefix) <= overlap and not any(corpus.manifest.mask_edges for corpus, *_ in pieces):
            return Batch(documents, seeds)
        scored = [torch.zeros_like(ids, dtype=torch.bool) for ids in documents]
        for flags, (corpus, start, end) in zip(scored, pieces, strict=True):
            flags[start - end :] = torch.from_numpy(corpus.scored(start, end))
        return Batch(documents, seeds, scored)

    return batch
