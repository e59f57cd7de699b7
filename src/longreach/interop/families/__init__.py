"""The checkpoint families, and which of them a folder holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longreach.checkpoint.folder import MODEL_TYPE, native_spec
from longreach.checkpoint.table import Table
from longreach.errors import LongreachError, unknown
from longreach.interop.families.bamba import Bamba
from longreach.interop.families.doge import Doge
from longreach.interop.families.falcon_h1 import FalconH1
from longreach.interop.families.falcon_mamba import FalconMamba
from longreach.interop.families.granite import Granite
from longreach.interop.families.jamba import Jamba
from longreach.interop.families.lfm2 import Lfm2, Lfm2Moe
from longreach.interop.families.llama import Llama
from longreach.interop.families.mamba import Mamba1Family
from longreach.interop.families.mamba2 import Mamba2Family
from longreach.interop.families.mamba_ssm import MambaSsm
from longreach.interop.families.nemotron_h import NemotronH
from longreach.interop.families.phi4flash import Phi4Flash
from longreach.interop.families.qwen import Qwen2, Qwen3
from longreach.interop.families.qwen3_5 import QWEN_HYBRIDS
from longreach.interop.families.sdar import Sdar
from longreach.interop.family import Family
from longreach.source import Source, open_source
from longreach.spec.model import ModelSpec

FAMILIES: dict[str, type[Family]] = {
    family.model_type: family
    for family in (
        Llama,
        Mamba1Family,
        Mamba2Family,
        Jamba,
        Bamba,
        Doge,
        Phi4Flash,
        *QWEN_HYBRIDS,
        Granite,
        NemotronH,
        FalconH1,
        FalconMamba,
        Lfm2,
        Lfm2Moe,
        Sdar,
        Qwen2,
        Qwen3,
    )
}
# The transformers wrapper saves our names under `network.`.
_OWN_NAMES: Table = [("*", "*"), ("network.*", "*")]


def read_spec(source: str | Path) -> ModelSpec:
    """The architecture of a run folder, a saved model or a hub name, without its weights."""
    return identify(open_source(source))[0]


def identify(source: Source, changes: Mapping[str, Any] | None = None) -> tuple[ModelSpec, Table]:
    """The spec, and the table of the tensors' names."""
    config, where = source.json("config.json") | dict(changes or {}), f"{source.label}/config.json"
    model_type = config.get("model_type")
    if model_type == MODEL_TYPE:
        _check_changes(changes, ["spec"])
        return native_spec(config, where), _OWN_NAMES
    kind = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if kind is None and not MambaSsm.describes(config):
        found = "no model_type" if model_type is None else f"the unknown model_type {model_type!r}"
        raise LongreachError(
            f"{where} has {found}; Longreach reads its own models, and {', '.join(FAMILIES)}"
        )
    _check_changes(changes, ["model_type", *(kind or MambaSsm).model_fields])
    try:
        family = kind.read(config, source) if kind else MambaSsm.parse(config).family()
        return family.spec(), family.table()
    except LongreachError as error:
        raise LongreachError(f"{where}: {error}") from None


def _check_changes(changes: Mapping[str, Any] | None, keys: list[str]) -> None:
    for key in changes or ():
        if key not in keys:
            raise unknown("config key", key, keys)
