"""The config.json of a saved model."""

from collections.abc import Mapping
from typing import Any, Literal

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record, dotted

MODEL_TYPE = "longreach"
FORMAT_VERSION = 1


class _Format(Record):
    """Checks `format_version` as the version of any stored record is checked."""

    version: Literal[1] = 1


def native_config(spec: ModelSpec) -> dict[str, Any]:
    """`model_type` is the key by which transformers, too, picks a model's class."""
    return {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "spec": spec.model_dump(mode="json"),
    }


def native_spec(config: Mapping[str, Any], where: str) -> ModelSpec:
    """The spec in a config.json. Its other keys are transformers' bookkeeping."""
    if "format_version" not in config:
        raise LongreachError(f"{where} has no format_version")
    _Format.parse({"version": config["format_version"]}, lambda _: f"{where}: format_version")
    return ModelSpec.parse(config.get("spec"), lambda place: f"{where}: {dotted(('spec', *place))}")
