"""Which code runs each operation on this machine, and whether it gets the right numbers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from longreach import ops
from longreach.api import Model
from longreach.ops import gated_attention
from longreach.ops.attention import KeyValues, attend, commit
from longreach.ops.backend import forced, pick, triton_obstacle, upcast
from longreach.ops.conv import causal_conv
from longreach.ops.cross_entropy import cross_entropy
from longreach.ops.expert_gather import mix_experts
from longreach.ops.gate import swiglu
from longreach.ops.gated_attention import Masking
from longreach.ops.linear import linear
from longreach.ops.norm import rms_norm
from longreach.ops.quantized import quantize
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
    """`run` takes random tensors of `shapes`. On a CPU it runs numba's loops for the `loops` types.

    `triton` and `portable` name what runs on a GPU that has Triton, and what runs otherwise.
    """

    operation: str
    run: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]
    loops: tuple[torch.dtype, ...] = ()
    triton: str = "Triton"
    portable: str = "torch"

    def backend(self, device: torch.device, dtype: torch.dtype) -> str:
        if pick(torch.empty(0, device=device, dtype=dtype)) == "triton":
            return self.triton
        return "numba" if device.type == "cpu" and dtype in self.loops else self.portable


def _packed(like: Tensor) -> Sequences:
    return Sequences.of_lengths([_CUT, _TOKENS - _CUT], like.device)


def _scan(scan: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    def run(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        return scan(x, dt, -A.abs(), B, C, dt_softplus=True, cu_seqlens=_packed(x).cu_seqlens)[0]

    return run


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    g, beta = -upcast(a).abs() / 16, upcast(b).sigmoid()
    return ops.gated_delta_rule(q, k / 16, v, g, beta, cu_seqlens=_packed(v).cu_seqlens)[0]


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


def _gated_attention(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    step, masking = Step.whole(_packed(q), _TOKENS), Masking("additive", keep_window=32)
    return gated_attention.attend(q, k, v, upcast(gates).abs(), masking, {}, step, None, 0.125)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return causal_conv(x, weight, bias, None, _packed(x))


def _norm(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    return rms_norm(x, weight, 1e-5, gate)


def _experts(x: Tensor, down: Tensor, up: Tensor, weights: Tensor) -> Tensor:
    picks = torch.arange(weights.numel(), device=x.device).view(weights.shape) * 7 % len(down)
    return mix_experts(x / 8, down, up, picks, upcast(weights), "silu")


def _loss(hidden: Tensor, head: Tensor) -> Tensor:
    targets = torch.arange(_TOKENS, device=head.device)
    return cross_entropy(hidden / 8, head, targets, torch.ones_like(targets).float())[0]


@torch.no_grad()
def _int8_product(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, quantize(weight, x.device, x.dtype))


_FP32 = (torch.float32,)
_WITH_BF16 = (torch.bfloat16, torch.float32)
_UP_TO_FP32 = (torch.float16, torch.bfloat16, torch.float32)
_ROWS, _GROUP, _STATES = (_TOKENS, 64), (1, _TOKENS, 1, 64), (1, _TOKENS, 16)
_HEADS: list[tuple[int, ...]] = [(_TOKENS, 4, 64), (_TOKENS, 2, 64), (_TOKENS, 2, 64)]
_PROBES = [
    _Probe(
        "ssd",
        _scan(ops.ssd),
        [(1, _TOKENS, 4, 64), (1, _TOKENS, 4), (4,), _GROUP, _GROUP],
        loops=_UP_TO_FP32,
        portable="torch, in chunks",
    ),
    _Probe(
        "selective scan",
        _scan(ops.selective_scan),
        [(1, *_ROWS), (1, *_ROWS), (64, 16), _STATES, _STATES],
        loops=_UP_TO_FP32,
        portable="torch, token by token",
    ),
    _Probe(
        "delta rule",
        _delta_rule,
        [*[(1, _TOKENS, 1, 128)] * 3, *[(1, _TOKENS, 1)] * 2],
        portable="torch, in chunks",
    ),
    _Probe("convolution", _convolution, [_ROWS, (64, 4), (64,)], loops=_FP32),
    _Probe("causal attention", _attention(None), _HEADS, triton="SDPA", portable="SDPA"),
    _Probe("masked attention", _attention(32), _HEADS, portable="SDPA, in tiles"),
    _Probe("cached attention", _cached_attention, _HEADS, loops=_WITH_BF16, portable="SDPA"),
    _Probe("gated attention", _gated_attention, [*_HEADS, (_TOKENS, 2)]),
    _Probe("norm", _norm, [_ROWS, (64,), _ROWS], loops=_FP32),
    _Probe("gate", swiglu, [_ROWS], loops=_FP32),
    _Probe("experts", _experts, [_ROWS, (256, 64), (256, 64), (_TOKENS, 8)], loops=_FP32),
    _Probe("cross-entropy", _loss, [_ROWS, (257, 64)], portable="torch, in chunks"),
]
_INT8_PROBES = [
    _Probe("int8 product, 1 row", _int8_product, [(1, 640), (1030, 640)], loops=_UP_TO_FP32),
    _Probe("int8 product, 9 rows", _int8_product, [(9, 640), (257, 640)], loops=_UP_TO_FP32),
    _Probe(
        "int8 product, 600 rows", _int8_product, [(600, 64), (257, 64)], triton="Triton, cuBLAS"
    ),
]


def reason(device: torch.device, dtype: torch.dtype) -> str:
    """Why operations on `device` get the backends that they do."""
    if obstacle := triton_obstacle():
        return f"No Triton kernels: {obstacle}."
    if device.type == "cpu" or dtype == torch.float64:
        return "No Triton kernels: they need a GPU, and fp32, bf16 or fp16."
    return "Triton kernels: there is a CUDA device, Triton, a C compiler and Python's headers."


def examine(device: torch.device, dtype: torch.dtype, quantized: bool = False) -> Iterator[Finding]:
    """Run each operation on random inputs, and compare it with its float64 reference."""
    for probe in _PROBES + _INT8_PROBES * quantized:
        backend = probe.backend(device, dtype)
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
    """The output, and the gradient of each input if the operation has any."""
    output = probe.run(*(tensor.requires_grad_() for tensor in inputs))
    if not output.requires_grad:
        return [output]
    # The factor keeps the gradients above float16's smallest numbers.
    loss = 64 * output.float().square().mean().sqrt()
    return [output.detach(), *torch.autograd.grad(loss, inputs)]
