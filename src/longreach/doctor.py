"""Which code runs each operation on this machine, and whether it gets the right numbers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from longreach import ops
from longreach.api import Model
from longreach.ops.attention import KeyValues, attend, commit
from longreach.ops.backend import forced, pick, triton_obstacle
from longreach.ops.conv import causal_conv
from longreach.ops.cross_entropy import cross_entropy
from longreach.ops.gate import swiglu
from longreach.ops.norm import rms_norm
from longreach.spec import Attention, BlockSpec, ModelSpec
from longreach.state import Sequences, Step

_TOKENS, _CUT = 160, 70
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Finding:
    """`error` is the largest relative error of the output and the gradients, against float64."""

    operation: str
    backend: str
    error: float | None
    passed: bool
    failure: str | None = None


@dataclass(frozen=True)
class _Probe:
    operation: str
    with_triton: str
    on_cpu: str
    shapes: list[tuple[int, ...]]
    run: Callable[..., Tensor]


def _packed(like: Tensor) -> Sequences:
    return Sequences.of_lengths([_CUT, _TOKENS - _CUT], like.device)


def _scan(scan: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    def run(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        return scan(x, dt, -A.abs(), B, C, dt_softplus=True, cu_seqlens=_packed(x).bounds)[0]

    return run


def _attention(window: int | None) -> Callable[..., Tensor]:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        step = Step.whole(Sequences.equal(1, _TOKENS, q.device), _TOKENS)
        return attend(q, KeyValues(k, v, window), step, None, 0.125)

    return run


@torch.no_grad()
def _cached_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    block = BlockSpec(mixer=Attention(heads=4, kv_heads=2, head_dim=64))
    spec = ModelSpec(vocab_size=2, width=1, blocks=(block,))
    state = Model(spec).to(q.device, q.dtype).new_state()
    outputs = []
    for part in (slice(0, _TOKENS - 1), slice(_TOKENS - 1, _TOKENS)):
        with state.advancing([len(q[part])], [len(q[part])]) as step:
            held = state.cache.storage[0]
            source = KeyValues(k[part], v[part], None, held["keys"], held["values"])
            outputs.append(attend(q[part], source, step, None, 0.125))
            commit(source, step)
    return torch.cat(outputs)


def _loss(hidden: Tensor, head: Tensor) -> Tensor:
    targets = torch.arange(_TOKENS, device=head.device)
    return cross_entropy(hidden / 8, head, targets, torch.ones_like(targets).float())[0]


_HEADS: list[tuple[int, ...]] = [(_TOKENS, 4, 64), (_TOKENS, 2, 64), (_TOKENS, 2, 64)]
_PROBES = [
    _Probe(
        "ssd", "Triton", "chunked matrix products",
        [(1, _TOKENS, 4, 64), (1, _TOKENS, 4), (4,), *[(1, _TOKENS, 1, 64)] * 2], _scan(ops.ssd),
    ),
    _Probe(
        "selective scan", "Triton", "numba",
        [*[(1, _TOKENS, 64)] * 2, (64, 16), *[(1, _TOKENS, 16)] * 2], _scan(ops.selective_scan),
    ),
    _Probe(
        "convolution", "Triton", "shifted products", [(_TOKENS, 64), (64, 4), (64,)],
        lambda x, weight, bias: causal_conv(x, weight, bias, None, _packed(x)),
    ),
    _Probe("causal attention", "SDPA, cuDNN first", "SDPA", _HEADS, _attention(None)),
    _Probe("masked attention", "Triton", "SDPA by tiles", _HEADS, _attention(32)),
    _Probe("cached attention", "Triton", "SDPA, numba for decoding", _HEADS, _cached_attention),
    _Probe(
        "norm", "Triton", "torch", [(_TOKENS, 64), (64,), (_TOKENS, 64)],
        lambda x, weight, gate: rms_norm(x, weight, 1e-5, gate),
    ),
    _Probe("gate", "Triton", "torch", [(_TOKENS, 64)], swiglu),
    _Probe("cross-entropy", "Triton", "torch, in chunks", [(_TOKENS, 64), (257, 64)], _loss),
]  # fmt: skip


def reason(device: torch.device, dtype: torch.dtype) -> str:
    """Why operations on `device` get the backends that they do."""
    if obstacle := triton_obstacle():
        return f"No Triton kernels: {obstacle}."
    if device.type == "cpu" or dtype == torch.float64:
        return "No Triton kernels: they need a GPU, and fp32, bf16 or fp16."
    return "Triton kernels: there is a CUDA device, Triton, a C compiler and Python's headers."


def examine(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """Run each operation on random inputs, and compare it with its float64 reference."""
    triton = pick(torch.empty(0, device=device, dtype=dtype)) == "triton"
    for probe in _PROBES:
        portable = probe.on_cpu if device.type == "cpu" else "portable torch (slow)"
        backend = probe.with_triton if triton else portable
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in probe.shapes]
        with forced("reference"):
            expected = _results(probe, [tensor.double() for tensor in inputs])
        try:
            actual = _results(probe, [tensor.to(device) for tensor in inputs])
        except Exception as failure:  # Whatever a compiler or a driver raises is the finding.
            yield Finding(probe.operation, backend, None, False, repr(failure)[:500])
            continue
        pairs = zip(actual, expected, strict=True)
        error = torch.stack([(a.cpu() - e).norm() / e.norm() for a, e in pairs]).max()
        if error.isfinite():
            yield Finding(probe.operation, backend, float(error), bool(error <= _TOLERANCE[dtype]))
        else:
            yield Finding(probe.operation, backend, None, False, "a result is not finite")


def _results(probe: _Probe, inputs: list[Tensor]) -> list[Tensor]:
    output = probe.run(*(tensor.requires_grad_() for tensor in inputs))
    if not output.requires_grad:
        return [output]
    return [
        output.detach(),
        *torch.autograd.grad(output.float().square().mean().sqrt() * 64, inputs),
    ]
