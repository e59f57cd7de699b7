"""Writes and reads the model folder."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from longreach.errors import LongreachError
from longreach.network import Network
from longreach.spec.model import ModelSpec
from longreach.text import ByteTokenizer, Tokenizer, load_tokenizer


def write_model(
    folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], tokenizer: Tokenizer
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.detach().contiguous() for name, tensor in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(folder)
    config = {"format": "longreach", "version": 1, "spec": spec.model_dump(mode="json")}
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def read_model(
    folder: Path, device: torch.device, dtype: torch.dtype | None
) -> tuple[Network, Tokenizer]:
    try:
        spec = ModelSpec.parse(json.loads((folder / "config.json").read_text())["spec"])
        weights = load_file(folder / "model.safetensors", device=str(device))
    except (OSError, SafetensorError) as error:
        raise LongreachError(f"cannot read the model in {folder}: {error}") from None
    with torch.device("meta"):
        network = Network(spec)
    network.load_state_dict({name: t.to(dtype) for name, t in weights.items()}, assign=True)
    has_tokenizer = (folder / "tokenizer.json").exists()
    return network, load_tokenizer(folder) if has_tokenizer else ByteTokenizer()
