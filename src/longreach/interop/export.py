"""Writes a model for transformers: as a family that it has, or for Longreach's wrapper."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from longreach.checkpoint.config import native_config
from longreach.checkpoint.folder import CONFIG, staged, write_json, write_tensors
from longreach.data.stored import require_vacant
from longreach.errors import LongreachError, unknown
from longreach.interop.family import Family
from longreach.interop.folding import plain_spec, plain_weights
from longreach.interop.padding import padded_spec, padded_weights
from longreach.interop.registry import FAMILIES
from longreach.network import Network
from longreach.source.folder import INDEX, WEIGHTS
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer

WRAPPER = "wrapper"
# With `trust_remote_code`, transformers runs this file, and so finds the installed package.
POINTER_MODULE = "modeling_longreach"
POINTER_SOURCE = "from longreach.hf import LongreachConfig, LongreachForCausalLM  # noqa: F401\n"
AUTO_MAP = {
    "AutoConfig": f"{POINTER_MODULE}.LongreachConfig",
    "AutoModelForCausalLM": f"{POINTER_MODULE}.LongreachForCausalLM",
}


class Plan(NamedTuple):
    """The config to write, or None for the wrapper, and anything that the user should know."""

    family: Family | None
    note: str | None = None

    @property
    def format(self) -> str:
        return self.family.model_type if self.family else WRAPPER


def plan_export(spec: ModelSpec, format: str = "auto") -> Plan:
    """`auto` takes a family only if transformers would then compute the same function."""
    if format == WRAPPER:
        return Plan(None)
    if format in FAMILIES:
        try:
            return _as_family(spec, FAMILIES[format])
        except LongreachError as error:
            raise LongreachError(f"the model is not a {format}: {error}") from None
    if format != "auto":
        raise unknown("format", format, ["auto", WRAPPER, *FAMILIES])
    for name, kind in FAMILIES.items():
        with suppress(LongreachError):
            plan = _as_family(spec, kind)
            if plan.family and (caveat := plan.family.caveat()):
                return Plan(None, f"{caveat}; the format {name} writes that layout all the same")
            return plan
    return Plan(None, "transformers has no family with this architecture")


def _as_family(spec: ModelSpec, kind: type[Family]) -> Plan:
    padded = padded_spec(plain_spec(spec))
    family = kind.for_spec(padded)
    added = padded.parameter_count() / spec.parameter_count() - 1
    note = f"transformers refuses this shape, so heads of zeros add {added:.0%} to the weights"
    return Plan(family, family.caveat() or (note if added else None))


def export(
    network: Network, tokenizer: Tokenizer, folder: Path, plan: Plan, shard_bytes: int = 5 * 10**9
) -> None:
    """Write the network as `plan` says, in files of at most `shard_bytes` or one tensor."""
    require_vacant(folder)
    common = {
        "dtype": str(network.dtype).removeprefix("torch."),
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": None,
    }
    with staged(folder) as stage:
        if plan.family is None:
            config = native_config(network.spec)
            config |= {"architectures": ["LongreachForCausalLM"], "auto_map": AUTO_MAP}
            tensors = dict(network.state_dict())
            (stage / f"{POINTER_MODULE}.py").write_text(POINTER_SOURCE)
        else:
            config = plan.family.config_json()
            tensors = _family_tensors(network, plan.family)
        write_json(stage / CONFIG, config | common)
        tokenizer.save(stage)
        _write_shards(stage, tensors, shard_bytes)


def _family_tensors(network: Network, family: Family) -> dict[str, Tensor]:
    weights = padded_weights(plain_weights(network), plain_spec(network.spec))
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    return {
        name: weights[piece.target].reshape(-1)[piece.span].view(piece.shape)
        for name, piece in family.layout(family.spec()).pieces(shapes).items()
    }


def _write_shards(folder: Path, tensors: Mapping[str, Tensor], limit: int) -> None:
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS, shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
