"""A run's text: sources are prepared in its folder, opened from there, and made into batches."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from longreach.data import Corpus, is_corpus, prepare, tokenizer_for
from longreach.data.corpus import Span
from longreach.data.documents import Reading, has_records, is_named_source
from longreach.data.mixture import MixedRows, Mixture
from longreach.data.packing import Part, Split, mix, split, whole
from longreach.data.preparation import fingerprint_of, no_replies
from longreach.data.settings import Data, TextSource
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

# With the share, this stands for a validation text's fingerprint where the split is proportional.
_SHARE = "share:"

_log = logging.getLogger("longreach")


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

    def corpus(source: TextSource, path: str, own: Path, limit: int | None = None) -> Corpus:
        if is_corpus(path):
            return _suitable(Corpus(Path(path)), tokenizer, limit)
        reading = _applied(source, path)
        if reading.loss_on == "assistant" and len(data.sources) > 1:  # It may be another's.
            reading = reading.replace(loss_on=None)
        return prepare(path, own, tokenizer, reading, max_tokens=limit, progress=progress)

    _refuse_idle_settings(data)
    tokens, trained, tested = 0, [], []
    has_replies = {}
    for source, own, own_validation in _places(data, folder):
        training = corpus(source, source.path, own, source.max_tokens)
        held = corpus(source, source.validation, own_validation) if source.validation else None
        # A corpus of the first version is split as it always was.
        proportional = training.manifest.version > 1 and source.held_out
        test = (
            held.manifest.fingerprint if held else f"{_SHARE}{source.held_out}" * bool(proportional)
        )
        parts = _split(source, training, held, test)
        _check_rows(parts, length)
        tokens += parts.training.tokens
        trained.append(training.manifest.fingerprint)
        tested.append(test)
        if source.loss_on == "assistant":
            has_replies[source.path] = training.manifest.conversations
    if has_replies and not any(has_replies.values()):
        raise no_replies(next(iter(has_replies)))
    return tokens, ",".join(trained), ",".join(tested) if any(tested) else None


def _applied(source: TextSource, path: str) -> TextSource:
    """Sources share their settings, so a field may be meant for another than this one."""
    return source.replace(field=None) if source.field and not has_records(path, source) else source


def _refuse_idle_settings(data: Data) -> None:
    """Each value of a setting must bear on one of the texts for which it is set."""
    idle: dict[tuple[str, Any], list[str]] = {}
    used = set()
    for source in data.sources:
        for path in filter(None, (source.path, source.validation)):
            settings = source.model_dump(
                mode="json", include={*Reading.model_fields}, exclude_none=True
            )
            if is_corpus(path):
                manifest = Corpus(Path(path)).manifest
                # The first version does not say how its source was read.
                first = {key: settings.get(key) for key in ("field", "encoding")}
                applied = manifest.reading if manifest.version > 1 else first
                applied = {"loss_on": "assistant", "special_tokens": False} | applied
                cause = "is already prepared"
            elif is_named_source(path):
                applied = _applied(source, path).model_dump(exclude={"encoding", "exclude"})
                cause = "has no files or fields of that kind"
            else:
                applied, cause = _applied(source, path).model_dump(mode="json"), "is plain text"
            for key, value in settings.items():
                idle.setdefault((key, repr(value)), []).append(f"{path} {cause}")
                used |= {(key, repr(value))} if applied.get(key) == value else set()
    for (key, value), causes in idle.items():
        if (key, value) not in used:
            raise LongreachError(f"data.{key} {value} would have no effect: {causes[0]}")


def _suitable(corpus: Corpus, tokenizer: Tokenizer, limit: int | None) -> Corpus:
    if corpus.manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise _other_tokenizer(corpus)
    if corpus.manifest.conversations and corpus.tokenizer().template != tokenizer.template:
        raise LongreachError(
            f"{corpus.folder} was prepared with another chat template than this run's; prepare the "
            "conversations again"
        )
    if limit:
        raise LongreachError(
            f"{corpus.folder} is already prepared, so data.max_tokens cannot apply"
        )
    return corpus


def _check_rows(parts: Split, length: int) -> None:
    """Refuse what fills no row, and report the conversations that a row cannot hold."""
    training = parts.training
    manifest = training.corpus.manifest
    if manifest.conversations and not training.packed(length):
        raise LongreachError(
            f"no conversation of {manifest.source} reaches a reply within a row's {length:,} "
            f"tokens; raise batch.length (the longest has {training.packed(length).longest:,})"
        )
    if not manifest.conversations and training.tokens < length:
        raise LongreachError(
            f"{manifest.source} is too short: it has {training.tokens:,} tokens to train on, "
            f"and one row takes {length:,}; give more text, or lower batch.length"
        )
    for kind, part in ("training", training), ("held-out", parts.held_out):
        if part.corpus.manifest.conversations and (packed := part.packed(length)).cut:
            _log.warning(
                "%s",
                f"{part.corpus.manifest.source}: {packed.cut:,} of {packed.conversations:,} {kind} "
                f"conversations are longer than a row's {length:,} tokens, and are cut there; "
                f"{packed.dropped:,} of those reach no reply, and are left out. batch.length="
                f"{packed.longest} would hold them all",
            )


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
    known = _known(trained, tested)
    if len(known) != len(data.sources):
        raise LongreachError(f"{folder.path} was started with {len(known)} sources")
    splits = []
    for (source, own, own_held), (first, second) in zip(_places(data, folder), known, strict=True):
        held = corpus(source.validation, own_held, second) if source.validation else None
        splits.append(_split(source, corpus(source.path, own, first), held, second))
    return Mixture(dict(zip(data.names, splits, strict=True)), data.weights)


def has_moved(
    folder: "RunFolder", saved: "TrainConfig", changes: Mapping[str, Any], key: str
) -> bool:
    """Whether the change of `key` only names a new place for the text that the run has read."""
    if key not in ("data.path", "data.validation"):
        return False
    identity, data = folder.read_identity(), saved.overridden(changes).data
    known = _known(identity.data_fingerprint or "", identity.validation_fingerprint)
    if len(known) != len(data.sources):
        return False
    places = zip(_places(data, folder), saved.data.sources, known, strict=True)
    for (source, own, own_held), before, (trained, tested) in places:
        if source.replace(path=before.path, validation=before.validation) != before:
            return False
        if (
            key == "data.path"
            and source.path != before.path
            and not _gives(source, source.path, source.max_tokens, own, trained)
        ):
            return False
        if source.validation != before.validation and not (
            source.validation and _gives(source, source.validation, None, own_held, tested)
        ):
            return False
    return True


def _gives(source: TextSource, path: str, limit: int | None, own: Path, fingerprint: str) -> bool:
    """Whether `path` has the tokens of a fingerprint. Raw text must be tokenised to find out."""
    if is_corpus(path):
        return Corpus(Path(path)).manifest.fingerprint == fingerprint
    try:
        return (
            own.exists()
            and fingerprint_of(path, Corpus(own).tokenizer(), source, limit) == fingerprint
        )
    except LongreachError:
        return False


def _known(trained: str, tested: str | None) -> list[tuple[str, str]]:
    """For each source, the fingerprints of its corpus and of how it is tested."""
    return list(zip_longest(trained.split(","), (tested or "").split(","), fillvalue=""))


def _places(data: Data, folder: "RunFolder") -> Iterator[tuple[TextSource, Path, Path]]:
    """Each source, and where the run keeps the tokens of its text and its validation text."""
    sources = data.sources
    for number, source in enumerate(sources, 1):
        inner = str(number) if len(sources) > 1 else ""
        yield source, folder.corpus / inner, folder.validation / inner


def _split(source: TextSource, training: Corpus, validation: Corpus | None, tested: str) -> Split:
    if validation is not None:
        return Split(whole(training), whole(validation), str(source.validation))
    if not source.held_out:
        return Split(whole(training), Part(training, []), "nothing")
    return split(training, source.held_out, tested.startswith(_SHARE))


def _other_tokenizer(corpus: Corpus) -> LongreachError:
    return LongreachError(
        f"{corpus.folder} was prepared with another tokenizer than this run's, one of "
        f"{corpus.tokenizer().size:,} ids; use that one, or prepare the text again"
    )


def training_batches(run: "TrainingRun", objective: Objective) -> Batches:
    assert run.text is not None
    config, length = run.config, run.config.budget.length
    rows = MixedRows(run.text, length, config.seed)
    batches = corpus_batches(rows, run.tokenizer, objective, config.seed)
    if objective.overlap and (config.system.graphs or config.system.compile):
        return lambda rows: _filled(batches(rows), len(rows) * length, length, objective.overlap)
    return batches


def _filled(batch: Batch, tokens: int, length: int, overlap: int) -> Batch:
    """Rows of conversations are not quite full, and a graph or compiled code holds one shape."""
    room = tokens - sum(len(document) - overlap for document in batch.documents)
    if room <= 0 or batch.scored is None:
        return batch
    sizes = [min(length, room - start) + overlap for start in range(0, room, length)]
    padding = [torch.zeros(size, dtype=torch.int64) for size in sizes]
    return Batch(
        [*batch.documents, *padding],
        [*batch.seeds, *[0] * len(padding)],
        [*batch.scored, *(ids.bool() for ids in padding)],
    )


def corpus_batches(
    row_spans: Callable[[int], tuple[Corpus, list[Span]]],
    tokenizer: Tokenizer,
    objective: Objective,
    seed: int,
) -> Batches:
    """Each piece of a document is a sequence of its own, after a lead that is never scored.

    The lead is the tokenizer's prefix where a document begins, if it has one, and otherwise the
    tokens before the piece that the objective needs. A conversation has none.
    """
    overlap, prefix = objective.overlap, tokenizer.prefix_ids

    def led(corpus: Corpus, start: int, end: int) -> Tensor:
        if corpus.manifest.conversations:
            return torch.from_numpy(corpus.read(start, end))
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
