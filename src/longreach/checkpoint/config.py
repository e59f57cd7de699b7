"""The config.json of a saved model."""

from collections.abc import Mapping
from typing import Any

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import dotted

MODEL_TYPE = "longreach"
FORMAT_VERSION = 1


def native_config(spec: ModelSpec) -> dict[str, Any]:
    """`model_type` is the key by which transformers, too, picks a model's class."""
    return {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "spec": spec.model_dump(mode="json"),
    }


def native_spec(config: Mapping[str, Any], where: str) -> ModelSpec:
    """Other keys than ours are transformers' bookkeeping, and change nothing."""
    version, spec = config.get("format_version"), config.get("spec")
    if type(version) is not int or version < 1 or not isinstance(spec, dict):
        raise LongreachError(f"{where} needs a format_version and a spec")
    known = ModelSpec.model_fields["version"].default
    for what, found, newest in (
        ("format_version", version, FORMAT_VERSION),
        ("spec version", spec.get("version"), known),
    ):
        if isinstance(found, int) and found > newest:
            raise LongreachError(
                f"{where} has {what} {found}, newer than the {newest} that this Longreach reads; "
                "upgrade Longreach"
            )
    return ModelSpec.parse(spec, lambda place: f"{where}: {dotted(('spec', *place))}")
