"""Prefill, decoding and training on a CPU, each beside the ceiling that bounds it."""

import shutil
from collections.abc import Container, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
from torch import Tensor

from longreach.api import Model
from longreach.bench import llama_cpp
from longreach.bench.peers import peer_speeds
from longreach.bench.timing import matrix_rate, milliseconds, seconds
from longreach.engine import Engine, Sampling
from longreach.network.quantization import quantized
from longreach.objectives import Batch, objective_for
from longreach.ops.compiled.memory import keep_freed_memory
from longreach.ops.linear import linear
from longreach.spec import MLP, Attention, BlockSpec, ModelSpec, Rope
from longreach.spec.mamba import Mamba, Mamba2

PREFILL_TOKENS = 512
TRAINED_TOKENS = 256
_WARM_UP_TOKENS, _DECODED_TOKENS = 12, 32
_DECODING = {"decode": 4, "decode bf16": 2, "decode int8": 1}  # The bytes of a weight.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class CpuSpeed:
    """A speed, its ceiling and those of the peers that were timed. `peer` is transformers."""

    model: str
    work: str
    tokens_per_second: float
    ceiling: float
    peer: float | None
    llama_cpp: float | None

    @property
    def share(self) -> float:
        return self.tokens_per_second / self.ceiling


def mamba_specs(width: int = 768, depth: int = 24, vocab_size: int = 50_288) -> list[ModelSpec]:
    """Mamba-1 and Mamba-2; by default, in the shapes of their 130M checkpoints."""
    mixers = (Mamba(inner=2 * width, rank=width // 16), Mamba2(heads=width // 32))
    shape = {"width": width, "vocab_size": vocab_size, "tie_embeddings": True}
    return [
        ModelSpec.parse(shape | {"name": mixer.kind, "blocks": [BlockSpec(mixer=mixer)] * depth})
        for mixer in mixers
    ]


def llama_spec(heads: int = 9, depth: int = 30, vocab_size: int = 49_152) -> ModelSpec:
    """By default, in the shape of SmolLM2-135M."""
    mixer = Attention(heads=heads, kv_heads=heads // 3, head_dim=64, rope=Rope())
    blocks = [BlockSpec(mixer=mixer, ffn=MLP(hidden=heads * 512 // 3))] * depth
    shape = {"width": 64 * heads, "vocab_size": vocab_size, "tie_embeddings": True}
    return ModelSpec.parse(shape | {"name": "llama", "blocks": blocks})


def available_peers() -> dict[str, bool]:
    return {
        "transformers": find_spec("transformers") is not None,
        "llama.cpp": shutil.which(llama_cpp.PROGRAM) is not None,
    }


def measure(spec: ModelSpec, peers: Container[str] = ()) -> Iterator[CpuSpeed]:
    """One sequence, with random weights, in fp32 unless the work names another type.

    A ceiling counts only the weights' products. llama.cpp has F32 for fp32, and Q8_0 for int8.
    """
    ids = torch.randint(spec.vocab_size, (1, PREFILL_TOKENS))
    theirs = peer_speeds(spec, ids, ids[:, :TRAINED_TOKENS]) if "transformers" in peers else {}
    model, in_cpp = Model(spec), dict[str, float]()
    int8, half = deepcopy(model), deepcopy(model).bfloat16()
    quantized(int8.network)
    for kind in ("", " int8") if "llama.cpp" in peers else ():
        found = llama_cpp.speeds(model.network, bool(kind), PREFILL_TOKENS, _DECODED_TOKENS)
        in_cpp[f"prefill{kind}"], in_cpp[f"decode{kind}"] = found

    def result(work: str, speed: float, ceiling: float) -> CpuSpeed:
        return CpuSpeed(spec.name, work, speed, ceiling, theirs.get(work), in_cpp.get(work))

    matrices = [m.weight for m in model.network.blocks.modules() if isinstance(m, torch.nn.Linear)]
    head = model.network.embedding.weight  # of the head's shape, and often the head itself
    body_flops, head_flops = 2 * sum(matrix.numel() for matrix in matrices), 2 * head.numel()
    decoded, passes = _decoding([model, half, int8], ids, [*matrices, head])
    rate = max(matrix_rate(_CPU, torch.float32) for _ in range(3))

    for work, own in ("prefill", model), ("prefill int8", int8):
        prefill = milliseconds(partial(_prefill, own, ids), _CPU)
        yield result(work, 1e3 * PREFILL_TOKENS / prefill, rate / body_flops)
    for (work, size), speed in zip(_DECODING.items(), decoded, strict=True):
        yield result(work, speed, passes * 4 / size)
    training = _training(model, ids[0, : TRAINED_TOKENS + 1])
    yield result("train", training, rate / (3 * (body_flops + head_flops)))


def _prefill(model: Model, ids: Tensor) -> None:
    model(ids, model.new_state(), last=1)


@torch.no_grad()
def _decoding(
    models: list[Model], ids: Tensor, matrices: list[Tensor]
) -> tuple[list[float], float]:
    """Each model's tokens a second in the engine, and passes a second over the matrices alone.

    A pass is the fastest of summing each matrix, and of torch's and our products with a vector.
    They take turns with the tokens, so that all see the same load.
    """
    engines = [Engine(m.network, max_batch=1, max_context=PREFILL_TOKENS) for m in models]
    for engine in engines:
        engine.submit(ids[0, :64].tolist(), Sampling(max_tokens=PREFILL_TOKENS - 64, temperature=0))
        for _ in range(_WARM_UP_TOKENS):
            engine.step()
    vectors = [torch.randn(1, matrix.shape[1]) for matrix in matrices]
    works = (
        *(engine.step for engine in engines),
        lambda: [matrix.sum() for matrix in matrices],
        lambda: list(map(torch.nn.functional.linear, vectors, matrices)),
        lambda: list(map(linear, vectors, matrices)),
    )
    rounds = [[seconds(work, _CPU) for work in works] for _ in range(_DECODED_TOKENS)]
    if not all(engine.busy for engine in engines):
        raise RuntimeError("a request failed while it was being timed")
    speeds = [1 / median(times) for times in zip(*rounds, strict=True)]
    return speeds[: len(models)], max(speeds[len(models) :])


def _training(model: Model, document: Tensor) -> float:
    """Tokens a second over whole steps: forward, backward and AdamW."""
    keep_freed_memory()  # As `longreach train` does.
    objective = objective_for(model.spec)
    inputs = objective.collate(Batch([document], [0]), _CPU)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        objective.loss(model.network, inputs).total.backward()
        optimizer.step()
        optimizer.zero_grad()

    return 1e3 * TRAINED_TOKENS / milliseconds(step, _CPU)
