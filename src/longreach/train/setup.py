"""Makes a run in its folder, reconciles a resumed one with new settings, and opens its data."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from longreach.data import Corpus, Reading, is_corpus, prepare
from longreach.data.documents import is_named_source
from longreach.data.packing import Part, Split, split, whole
from longreach.data.stored import read_record
from longreach.data.vocabulary import tokenizer_for
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.objectives import objective_for
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer, load_tokenizer
from longreach.train import defaults
from longreach.train.config import TrainConfig, load_config
from longreach.train.folder import Identity, RunFolder, write_record
from longreach.train.results import Observer
from longreach.train.world import World

Initial = tuple[Network, Tokenizer]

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
_SOURCES = ("data.path", "data.validation")


class Run(NamedTuple):
    """A run as every rank reads it from the folder. Without `text` the caller gives batches."""

    folder: RunFolder
    config: TrainConfig
    identity: Identity
    tokenizer: Tokenizer
    text: Split | None


def create(
    folder: RunFolder,
    config: TrainConfig,
    initial: Initial | None,
    world: World,
    with_data: bool,
    observer: Observer,
) -> None:
    """Settle the tokenizer, the architecture, the tokens and every default, and write them down."""
    reading = Reading(field=config.data.field, encoding=config.data.encoding)
    if config.tokenizer is None and initial is None and not is_corpus(config.data.path):
        config = config.overridden({"tokenizer": "bytes"})
    tokenizer = initial[1] if initial else _tokenizer(config, reading)
    spec = defaults.model_spec(config, tokenizer.size, initial[0].spec if initial else None)
    objective_for(spec, tokenizer.eos_id, config.diffusion.form, config.diffusion.mask_rates)
    _require_room(spec, config, world)
    fingerprint, device = tokenizer.fingerprint, world.device.type
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        config = config.overridden({"system.precision": config.system.precision or "fp32"})

    def corpus(source: str, target: Path, max_tokens: int | None = None) -> Corpus:
        if not is_corpus(source):
            report = observer.preparing
            return prepare(
                source, target, tokenizer, reading, max_tokens=max_tokens, progress=report
            )
        found = Corpus(Path(source))
        if found.manifest.tokenizer_fingerprint != fingerprint:
            raise LongreachError(f"{source} was prepared with another tokenizer than this run's")
        if max_tokens:
            raise LongreachError(f"{source} is already prepared, so data.max_tokens cannot apply")
        return found

    data, training, held_out = config.data, None, None
    defaults.resolved(config, spec, device, None, False)  # Any fault, before the long wait.
    if with_data:
        training = corpus(data.path, folder.corpus, data.max_tokens)
        held_out = corpus(data.validation, folder.validation) if data.validation else None
    tokens = _split(config, training, held_out).training.tokens if training else None
    config = defaults.resolved(config, spec, device, tokens, pretrained=initial is not None)
    if tokens is not None and tokens < (config.batch.length or 0):
        raise LongreachError(
            f"{data.path} is too short: it has {tokens:,} tokens to train on, and one row takes "
            f"{config.batch.length:,}; give more text, or lower batch.length"
        )
    tokenizer.save(folder.tokenizer)
    folder.write_config(_anchored(config))
    identity = Identity(
        spec=spec,
        tokenizer_fingerprint=fingerprint,
        data_fingerprint=training.manifest.fingerprint if training else None,
        validation_fingerprint=held_out.manifest.fingerprint if held_out else None,
    )
    write_record(folder.identity, identity)


def reconciled(folder: RunFolder, given: TrainConfig, observer: Observer) -> TrainConfig:
    """The saved config with the values that `given` sets, if the run can change them."""
    saved = load_config(folder.config)
    before = saved.flat()
    changes = _anchored(given).flat(given_only=True)
    changes = {key: value for key, value in changes.items() if before.get(key) != value}
    for key, value in changes.items():
        moved = key in _SOURCES and is_corpus(value)  # Its fingerprint is checked on opening.
        if not (moved or key in _CHANGEABLE or key.partition(".")[0] in _CHANGEABLE):
            raise LongreachError(
                f"{folder.path} was started with {key} {before.get(key)!r:.80}, and cannot resume "
                f"with {value!r:.80}; leave it out, or start a new run with --init"
            )
    for key, value in changes.items():
        observer.note(f"{key} changes from {before[key]} to {value}")
    return saved.overridden(changes)


def opened(folder: RunFolder, config: TrainConfig, with_data: bool) -> Run:
    identity = read_record(Identity, folder.identity)

    def corpus(source: str | None, own: Path, fingerprint: str | None) -> Corpus | None:
        if fingerprint is None:
            return None
        found = Corpus(own if own.exists() else Path(source or own))
        if found.manifest.fingerprint != fingerprint:
            raise LongreachError(f"{found.folder} is not the corpus that the run was started with")
        return found

    training = corpus(config.data.path, folder.corpus, identity.data_fingerprint)
    held_out = corpus(config.data.validation, folder.validation, identity.validation_fingerprint)
    if with_data != (training is not None):
        source = "a corpus" if training else "a caller's own batches"
        raise LongreachError(f"{folder.path} was started on {source}, and must resume on the same")
    text = _split(config, training, held_out) if training else None
    return Run(folder, config, identity, load_tokenizer(folder.tokenizer), text)


def _require_room(spec: ModelSpec, config: TrainConfig, world: World) -> None:
    """Weights, gradients and AdamW's two moments take 16 bytes a parameter."""
    if world.device.type == "cuda":
        room = torch.cuda.get_device_properties(world.device).total_memory
    elif hasattr(os, "sysconf"):
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    needed = 16 * spec.parameter_count() / (world.size if config.system.parallel == "fsdp" else 1)
    if needed > room:
        raise LongreachError(
            f"training {spec.parameter_count():,} parameters takes at least {needed / 1e9:,.0f} "
            f"GB, and {world.device} has {room / 1e9:,.0f}; choose a smaller size, or shard over "
            "more GPUs with system.parallel=fsdp"
        )


def _tokenizer(config: TrainConfig, reading: Reading) -> Tokenizer:
    """The one named, or the one that a prepared corpus brings, which may be a BPE learnt for it."""
    name, source = config.tokenizer, config.data.path
    if name is None or (name.startswith("bpe:") and is_corpus(source)):
        return Corpus(Path(source)).tokenizer()
    return tokenizer_for(name, source, reading)


def _split(config: TrainConfig, training: Corpus, held_out: Corpus | None) -> Split:
    if held_out is not None:
        return Split(whole(training), whole(held_out), str(config.data.validation))
    if not config.data.held_out:
        return Split(whole(training), Part(training, []), "nothing")
    return split(training, config.data.held_out)


def _anchored(config: TrainConfig) -> TrainConfig:
    """With absolute data paths, so that a run resumes from any working directory."""
    given = config.flat(given_only=True)
    sources = {key: given[key] for key in _SOURCES if key in given}
    return config.overridden(
        {
            key: os.path.abspath(os.path.expanduser(source))
            for key, source in sources.items()
            if not is_named_source(source)
        }
    )
