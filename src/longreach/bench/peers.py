"""The same work in other libraries, to time beside ours."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from longreach.bench.timing import seconds
from longreach.errors import LongreachError
from longreach.interop.export import plan_export
from longreach.spec import ModelSpec

Peer = Callable[..., Tensor]
_DECODED_TOKENS = 8
_CPU = torch.device("cpu")


def transformers_config(spec: ModelSpec) -> dict[str, Any]:
    """The config of transformers' model of this architecture. Raises if there can be none."""
    family = plan_export(spec).family
    if family is None:
        raise LongreachError(f"transformers has no model like {spec.name}, so it has no peer")
    if find_spec("transformers") is None:
        raise LongreachError("--peer needs transformers; install Longreach's `hf` extra")
    return family.config_json()


def transformers_model(spec: ModelSpec, dtype: torch.dtype = torch.float32) -> nn.Module:
    """That model, with random weights, on the default device."""
    config = transformers_config(spec)
    from transformers import AutoConfig, AutoModelForCausalLM

    model: nn.Module = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype)
    return model


def mamba_ssm_ssd() -> Peer | None:
    """mamba-ssm's SSD, if the package is on the path. Its kernels are Triton, and need no build."""
    package = sys.modules.get("mamba_ssm") or find_spec("mamba_ssm")
    if package is None:
        return None
    if "mamba_ssm" not in sys.modules:  # Its `__init__` imports CUDA extensions, so it is not run.
        sys.modules["mamba_ssm"] = module_from_spec(package)  # type: ignore[arg-type]
    scan = import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    return lambda x, dt, A, B, C, D: scan(x, dt, A, B, C, 256, D=D, dt_softplus=True)


def fla_delta_rule() -> Peer | None:
    """fla-core's gated delta rule, if it is installed. Only its forward pass is timed, since it
    refuses the backward one on Hopper with Triton 3.6."""
    if find_spec("fla") is None:
        return None
    scan = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return lambda q, k, v, g, beta: scan(q, k, v, g=g, beta=beta, scale=1.0)[0]


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on (batch, heads, length, width)."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flex(length: int, window: int, device: torch.device) -> Peer:
    """Compiled FlexAttention in a causal window. A fourth input is a bias for each key."""

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) if window >= length else (key <= query) & (query - key < window)

    mask = create_block_mask(visible, None, None, length, length, device)

    def attend(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Any:
        def biased(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + bias[0][row, head, key]

        return flex_attention(q, k, v, biased if bias else None, mask)

    return torch.compile(attend, dynamic=False)


def peer_speeds(spec: ModelSpec, prompt: Tensor, document: Tensor) -> dict[str, float]:
    """transformers' tokens a second on a CPU, at the work that `bench.cpu` times for ours.

    The ids to prefill and to train on are (1, length). At the default shapes a pass takes up to
    minutes, so prefill and training are timed once, with no warm-up.
    """
    model, cache = transformers_model(spec).eval(), None
    name = "past_key_values" if spec.token_bytes() else "cache_params"

    @torch.no_grad()
    def feed(ids: Tensor) -> None:
        nonlocal cache
        output = model(ids, use_cache=True, logits_to_keep=1, **{name: cache})
        cache = output[name]
        output.logits.argmax(-1)

    prefill = seconds(lambda: feed(prompt), _CPU)
    decode = median(seconds(lambda: feed(prompt[:, :1]), _CPU) for _ in range(_DECODED_TOKENS))

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(document, labels=document, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    train = seconds(step, _CPU)
    return {
        "prefill": prompt.numel() / prefill,
        "decode": 1 / decode,
        "train": document.numel() / train,
    }
