"""A run, as every rank reads it from its folder."""

from pathlib import Path
from typing import NamedTuple

from longreach.data import Corpus
from longreach.data.packing import Part, Split, split, whole
from longreach.errors import LongreachError
from longreach.text import Tokenizer, load_tokenizer
from longreach.train.config import Data, TrainConfig
from longreach.train.folder import Identity, RunFolder


class Run(NamedTuple):
    """`text` is None if the run learns from batches that its caller makes."""

    folder: RunFolder
    config: TrainConfig
    identity: Identity
    tokenizer: Tokenizer
    text: Split | None


def open_run(folder: RunFolder, config: TrainConfig | None = None) -> Run:
    """The run in `folder`, under `config` or else its saved one."""
    identity, config = folder.read_identity(), config or folder.read_config()

    def corpus(source: str | None, own: Path, fingerprint: str | None) -> Corpus | None:
        if fingerprint is None:
            return None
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

    training = corpus(config.data.path, folder.corpus, identity.data_fingerprint)
    held_out = corpus(config.data.validation, folder.validation, identity.validation_fingerprint)
    text = split_text(config.data, training, held_out) if training else None
    return Run(folder, config, identity, load_tokenizer(folder.tokenizer), text)


def split_text(data: Data, training: Corpus, validation: Corpus | None) -> Split:
    if validation is not None:
        return Split(whole(training), whole(validation), str(data.validation))
    if not data.held_out:
        return Split(whole(training), Part(training, []), "nothing")
    return split(training, data.held_out)
