"""The checkpoint families, and which of them a folder holds."""

from pathlib import Path

from longreach.checkpoint.config import MODEL_TYPE, native_spec
from longreach.checkpoint.layout import Layout
from longreach.errors import unknown
from longreach.source import Source, open_source
from longreach.spec.model import ModelSpec


def read_spec(source: str | Path, revision: str | None = None) -> ModelSpec:
    """The architecture of a run folder, a saved model or a hub name, without its weights."""
    return identify(open_source(source, revision))[0]


def identify(source: Source) -> tuple[ModelSpec, Layout | None]:
    config = source.json("config.json")
    if config.get("model_type") != MODEL_TYPE:
        raise unknown("model_type", config.get("model_type"), [MODEL_TYPE])
    return native_spec(config, f"{source.label}/config.json"), None
