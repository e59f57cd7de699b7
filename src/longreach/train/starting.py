"""Makes a new run: its tokenizer, architecture, tokens and defaults."""

from pathlib import Path
from typing import NamedTuple

import torch

from longreach.data import Corpus, is_corpus, prepare, tokenizer_for
from longreach.data.stored import write_record
from longreach.errors import LongreachError
from longreach.interop.loading import load_network
from longreach.network import Network
from longreach.objectives import objective_for
from longreach.text import Tokenizer
from longreach.train import defaults
from longreach.train.config import TrainConfig
from longreach.train.folder import Identity, RunFolder
from longreach.train.resources import require_memory
from longreach.train.results import Observer
from longreach.train.run import split_text
from longreach.train.world import World


class Pretrained(NamedTuple):
    network: Network
    tokenizer: Tokenizer


def initial_model(config: TrainConfig) -> Pretrained | None:
    """The model that `config.init` names, if any."""
    if config.init is None:
        return None
    return Pretrained(*load_network(config.init, "cpu", "float32", tokenizer=config.tokenizer))


def run_tokenizer(config: TrainConfig, initial: Pretrained | None) -> Tokenizer:
    """The initial model's, or the one named, or that of a prepared corpus, or bytes."""
    name, source = config.tokenizer, config.data.path
    if initial is not None:
        return initial.tokenizer
    if is_corpus(source):
        own = Corpus(Path(source)).tokenizer()
        if name in (None, f"bpe:{own.size}"):
            return own
        if name and name.startswith("bpe:"):
            raise _other_tokenizer(Corpus(Path(source)))
    return tokenizer_for(name or "bytes", source, config.data)


def create(
    folder: RunFolder,
    config: TrainConfig,
    initial: Pretrained | None,
    world: World,
    with_data: bool,
    observer: Observer,
) -> None:
    """Write all that a run needs for its first step. Mistakes show before any text is tokenised."""
    data, device = config.data, world.device.type
    if initial is None and not is_corpus(data.path):
        config = config.with_defaults({"tokenizer": "bytes"})
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        config = config.with_defaults({"system.precision": "fp32"})
    tokenizer = run_tokenizer(config, initial)
    spec = defaults.model_spec(config, tokenizer.size, initial.network.spec if initial else None)
    objective_for(spec, tokenizer.eos_id, config.diffusion.form, config.diffusion.mask_rates)
    require_memory(spec, config, world)
    length = defaults.resolved(config, spec, device).budget.length

    def corpus(source: str, target: Path, limit: int | None = None) -> Corpus:
        if not is_corpus(source):
            return prepare(
                source, target, tokenizer, data, max_tokens=limit, progress=observer.preparing
            )
        found = Corpus(Path(source))
        if found.manifest.tokenizer_fingerprint != tokenizer.fingerprint:
            raise _other_tokenizer(found)
        if limit:
            raise LongreachError(f"{source} is already prepared, so data.max_tokens cannot apply")
        return found

    training = validation = tokens = None
    if with_data:
        training = corpus(data.path, folder.corpus, data.max_tokens)
        validation = corpus(data.validation, folder.validation) if data.validation else None
        tokens = split_text(data, training, validation).training.tokens
        if tokens < length:
            raise LongreachError(
                f"{training.manifest.source} is too short: it has {tokens:,} tokens to train on, "
                f"and one row takes {length:,}; give more text, or lower batch.length"
            )
    tokenizer.save(folder.tokenizer)
    folder.write_config(defaults.resolved(config, spec, device, tokens).with_absolute_paths())
    identity = Identity(
        spec=spec,
        tokenizer_fingerprint=tokenizer.fingerprint,
        data_fingerprint=training.manifest.fingerprint if training else None,
        validation_fingerprint=validation.manifest.fingerprint if validation else None,
    )
    write_record(folder.identity, identity)


def _other_tokenizer(corpus: Corpus) -> LongreachError:
    return LongreachError(
        f"{corpus.folder} was prepared with another tokenizer than this run's, one of "
        f"{corpus.tokenizer().size:,} ids; use that one, or prepare the text again"
    )
