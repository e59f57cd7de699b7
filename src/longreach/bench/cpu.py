"""Prefill, decoding and training on a CPU, each beside the ceiling that bounds it."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from longreach.api import Model
from longreach.bench.peers import peer_speeds
from longreach.bench.timing import matrix_rate, milliseconds, seconds
from longreach.engine import Engine, Sampling
from longreach.objectives import Batch, objective_for
from longreach.ops.compiled.memory import keep_freed_memory
from longreach.ops.linear import linear
from longreach.spec import BlockSpec, ModelSpec
from longreach.spec.mamba import Mamba, Mamba2

PREFILL_TOKENS = 512
TRAINED_TOKENS = 256
_WARM_UP_TOKENS, _DECODED_TOKENS = 12, 32
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class CpuSpeed:
    """A speed, its ceiling and, if it was timed, that of transformers, in tokens a second."""

    model: str
    work: str
    tokens_per_second: float
    ceiling: float
    peer: float | None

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


def measure(spec: ModelSpec, peer: bool = False) -> Iterator[CpuSpeed]:
    """One sequence in fp32, with random weights. A ceiling counts only the weights' products."""
    ids = torch.randint(spec.vocab_size, (1, PREFILL_TOKENS))
    theirs = peer_speeds(spec, ids, ids[:, :TRAINED_TOKENS]) if peer else {}

    def result(work: str, speed: float, ceiling: float) -> CpuSpeed:
        return CpuSpeed(spec.name, work, speed, ceiling, theirs.get(work))

    model = Model(spec)
    matrices = [m.weight for m in model.network.blocks.modules() if isinstance(m, torch.nn.Linear)]
    head = model.network.embedding.weight  # of the head's shape, and often the head itself
    body_flops, head_flops = 2 * sum(matrix.numel() for matrix in matrices), 2 * head.numel()
    rate = max(matrix_rate(_CPU, torch.float32) for _ in range(3))

    prefill = milliseconds(lambda: model(ids, model.new_state(), last=1), _CPU)
    yield result("prefill", 1e3 * PREFILL_TOKENS / prefill, rate / body_flops)
    yield result("decode", *_decoding(model, ids, [*matrices, head]))
    training = _training(model, ids[0, : TRAINED_TOKENS + 1])
    yield result("train", training, rate / (3 * (body_flops + head_flops)))


@torch.no_grad()
def _decoding(model: Model, ids: Tensor, matrices: list[Tensor]) -> tuple[float, float]:
    """The engine's tokens a second, and passes a second over the matrices alone.

    A pass is the fastest of summing each matrix, and of torch's and our products with a vector.
    They take turns with the tokens, so that all see the same load.
    """
    engine = Engine(model.network, max_batch=1, max_context=PREFILL_TOKENS)
    engine.submit(ids[0, :64].tolist(), Sampling(max_tokens=PREFILL_TOKENS - 64, temperature=0))
    for _ in range(_WARM_UP_TOKENS):
        engine.step()
    vectors = [torch.randn(1, matrix.shape[1]) for matrix in matrices]
    works = (
        engine.step,
        lambda: [matrix.sum() for matrix in matrices],
        lambda: list(map(torch.nn.functional.linear, vectors, matrices)),
        lambda: list(map(linear, vectors, matrices)),
    )
    rounds = [[seconds(work, _CPU) for work in works] for _ in range(_DECODED_TOKENS)]
    decoded, *passes = map(median, zip(*rounds, strict=True))
    return 1 / decoded, 1 / min(passes)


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
