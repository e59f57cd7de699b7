"""llama.cpp as a peer on a CPU: `llama-bench` on the same weights, written as a GGUF file."""

import json
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.network import Network

PROGRAM = "llama-bench"
_ALIGNMENT = _BLOCK = 32  # A tensor's first byte, and the weights that share a scale in Q8_0.
_F32, _Q8_0 = 0, 8
_NAMES = {
    "mixer_norm.weight": "attn_norm.weight",
    "ffn_norm.weight": "ffn_norm.weight",
    "ffn.out_proj.weight": "ffn_down.weight",
    "mixer.scans.0.conv.weight": "ssm_conv1d.weight",
    "mixer.scans.0.conv.bias": "ssm_conv1d.bias",
    "mixer.scans.0.x_proj.weight": "ssm_x.weight",
    "mixer.scans.0.dt_proj.weight": "ssm_dt.weight",
    "mixer.scans.0.dt_bias": "ssm_dt.bias",
    "mixer.scans.0.norm.weight": "ssm_norm.weight",
}


def speeds(network: Network, quantized: bool, prompt: int, decoded: int) -> tuple[float, float]:
    """Tokens a second of prefill and of decoding, in F32 or Q8_0, on as many threads as torch's."""
    with TemporaryDirectory() as folder:
        write_gguf(path := Path(folder) / "model.gguf", network, quantized)
        options = {"m": path, "t": torch.get_num_threads(), "p": prompt, "n": decoded}
        options |= {"r": 5, "ngl": 0, "o": "json"}
        command = [PROGRAM, *(word for k, v in options.items() for word in (f"-{k}", str(v)))]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    try:
        prefill, decode = (median(test["samples_ts"]) for test in json.loads(done.stdout))
    except (ValueError, LookupError, TypeError):
        said = (done.stderr.strip() or "nothing").splitlines()[-1]
        raise LongreachError(f"{PROGRAM} failed on {network.spec.name}, and said: {said}") from None
    return prefill, decode


def write_gguf(path: Path, network: Network, quantized: bool) -> None:
    """A stack of one block with a tied head: Llama's, Mamba-1's or Mamba-2's. It has no words."""
    keys, tensors = _keys(network), dict(_tensors(network))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, value in keys.items():
        if isinstance(value, str):
            header += _text(key) + struct.pack("<I", 8) + _text(value)
        else:
            form, kind = ("<If", 6) if isinstance(value, float) else ("<II", 4)
            header += _text(key) + struct.pack(form, kind, value)
    data = bytearray()
    for name, tensor in tensors.items():
        narrow = quantized and name.endswith(".weight") and tensor.ndim == 2
        kind = _Q8_0 if narrow and tensor.shape[1] % _BLOCK == 0 else _F32
        sizes = tensor.ndim, *reversed(tensor.shape)
        header += _text(name) + struct.pack(f"<I{tensor.ndim}QIQ", *sizes, kind, len(data))
        data += (_q8_0(tensor) if kind == _Q8_0 else tensor).numpy().tobytes()
        data += bytes(-len(data) % _ALIGNMENT)
    with path.open("wb") as file:
        file.writelines([header, bytes(-len(header) % _ALIGNMENT), data])


def _keys(network: Network) -> dict[str, str | int | float]:
    spec = network.spec
    mixer: Any = spec.blocks[0].mixer
    own: dict[str, int | float] = {
        "vocab_size": spec.vocab_size,
        "context_length": 8192,
        "embedding_length": spec.width,
        "block_count": spec.depth,
        "feed_forward_length": getattr(spec.blocks[0].ffn, "hidden", 0),
        "attention.head_count": getattr(mixer, "heads", 0),
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
    }
    if mixer.kind == "attention":
        own["attention.head_count_kv"] = mixer.kv_heads
    else:
        own |= {"ssm.conv_kernel": mixer.conv, "ssm.state_size": mixer.state}
        own["ssm.inner_size"] = mixer.scan_width
        own["ssm.time_step_rank"] = mixer.rank if mixer.kind == "mamba" else mixer.heads
        own["ssm.group_count"] = getattr(mixer, "groups", 0)
    family = "llama" if mixer.kind == "attention" else mixer.kind
    general = {"general.architecture": family, "tokenizer.ggml.model": "none"}
    return {**general, **{f"{family}.{key}": value for key, value in own.items()}}


def _tensors(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Queries and keys keep our order of channels, which RoPE turns at the same cost."""
    yield "token_embd.weight", network.embedding.weight.detach()
    yield "output_norm.weight", network.norm.weight.detach()
    block: Any
    for index, block in enumerate(network.blocks):
        ours = block.state_dict()
        theirs = {new: ours[old] for old, new in _NAMES.items() if old in ours}
        inward, outward = ours["mixer.in_proj.weight"], ours["mixer.out_proj.weight"]
        if block.ffn is None:
            A, D = -ours["mixer.scans.0.A_log"].exp(), ours["mixer.scans.0.D"]
            A, D = (A, D) if A.ndim == 2 else (A[:, None], D[:, None])
            theirs |= {"ssm_in.weight": inward, "ssm_out.weight": outward, "ssm_a": A, "ssm_d": D}
        else:
            names = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up"
            parts = *inward.split(block.mixer.widths), outward, *ours["ffn.in_proj.weight"].chunk(2)
            theirs |= {f"{name}.weight": part for name, part in zip(names, parts, strict=True)}
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in theirs.items())


def _q8_0(weight: Tensor) -> Tensor:
    """Each block is its step in fp16, and then its weights."""
    blocks = weight.reshape(-1, _BLOCK)
    steps = blocks.abs().amax(1, keepdim=True) / 127
    return torch.cat([steps.half().view(torch.int8), (blocks / steps).round().to(torch.int8)], 1)


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
