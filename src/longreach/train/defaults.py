"""Fills in what a config leaves open, from the model, the data and the device."""

from math import ceil
from typing import Any

from longreach.errors import LongreachError
from longreach.spec import architecture, default_learning_rate
from longreach.spec.model import ModelSpec
from longreach.train.config import TrainConfig

DEFAULT_ARCH = "sambay"

# On a CPU the default run is one that a tiny model finishes in two minutes on two cores.
_CPU_BATCH, _CPU_TOKENS = (4, 128), 204_800
# On a GPU: rows and length by parameter count, and 20 tokens a parameter or four epochs.
_GPU_BATCHES = {4e6: (16, 256), 6e7: (32, 512), float("inf"): (32, 2048)}
_TOKENS_PER_PARAMETER, _EPOCHS, _FEWEST_STEPS = 20, 4, 100
_MICRO_TOKENS = {"cpu": 4096, "cuda": 16384}
# Compiling takes about a minute, which only a run of some minutes wins back.
_COMPILE_FLOPS = 1e17
# A smaller micro-batch takes longer to launch than to run. A larger one needs the graphs' memory.
_GRAPH_FLOPS = 1e13
# After a shorter rise, small attention models stall at the loss of letter frequencies.
_WARMUP_STEPS = 150
_FINE_TUNING_RATE = 0.1


def model_spec(config: TrainConfig, tokens: int, initial: ModelSpec | None = None) -> ModelSpec:
    """The run's architecture, for a tokenizer with `tokens` ids."""
    settings = {"depth": config.depth, "objective": config.objective}
    settings = config.model | {key: value for key, value in settings.items() if value is not None}
    spec = initial or config.arch
    if isinstance(spec, ModelSpec):
        if settings.get("objective") == spec.objective:
            del settings["objective"]
        fixed = {"arch": initial and config.arch, "size": config.size} | settings
        if clash := next((key for key, value in fixed.items() if value is not None), None):
            source = "the initial model" if initial else "a whole spec as arch"
            raise LongreachError(f"{source} fixes the architecture, so {clash} cannot be set")
    else:
        name = spec or DEFAULT_ARCH
        spec = architecture(name, config.size, **{"vocab_size": tokens} | settings)
        if spec.objective == "diffusion":  # The mask takes one more id.
            spec = architecture(name, config.size, **{"vocab_size": tokens + 1} | settings)
    if (spec.mask_token_id or spec.vocab_size) < tokens:
        raise LongreachError(
            f"a vocabulary of {spec.vocab_size:,} is too small for the tokenizer's {tokens:,} ids"
            + (" and the mask" if spec.mask_token_id else "")
        )
    return spec


def resolved(
    config: TrainConfig, spec: ModelSpec, device: str, corpus_tokens: int | None = None
) -> TrainConfig:
    """`config` with every open choice made, for a `device` that is cpu or cuda."""
    parameters = spec.parameter_count()
    on_gpu, pretrained = device == "cuda", config.init is not None
    shape = next(shape for most, shape in _GPU_BATCHES.items() if parameters < most)
    rows, length = shape if on_gpu else _CPU_BATCH
    usual_tokens = rows * length
    length = config.batch.length or ceil(length / spec.block_size) * spec.block_size
    rows = config.batch.rows or max(1, usual_tokens // length)
    if length % spec.block_size:
        raise LongreachError(
            f"batch.length is {length}, which is not whole blocks of {spec.block_size} tokens"
        )

    budget = _TOKENS_PER_PARAMETER * parameters if on_gpu else _CPU_TOKENS
    if on_gpu and corpus_tokens:
        budget = min(budget, _EPOCHS * corpus_tokens)
    steps = config.steps or max(_FEWEST_STEPS, budget // (rows * length))
    micro_rows = config.batch.micro_rows or min(rows, max(1, _MICRO_TOKENS[device] // length))
    run_tokens = steps * rows * length
    rate = default_learning_rate(spec, rows * length) * (_FINE_TUNING_RATE if pretrained else 1)

    chosen: dict[str, Any] = {
        "arch": None if pretrained else DEFAULT_ARCH,
        "objective": spec.objective,
        "steps": steps,
        "batch.rows": rows,
        "batch.length": length,
        "batch.micro_rows": micro_rows,
        "optimizer.learning_rate": float(f"{rate:.3g}"),
        "schedule.warmup": round(min(max(_WARMUP_STEPS / steps, 0.02), 0.3), 3),
        # Validation takes about a tenth of a short run, and far less of a long one.
        "validation.every": min(max(ceil(steps / 5), 20), 1000),
        "validation.tokens": min(max(run_tokens // 32, 2 * length), 1 << 20),
        "validation.final_tokens": max(run_tokens // 4, 8 * length),
        "system.precision": "bf16" if on_gpu else "fp32",
        "system.compile": on_gpu and 6 * parameters * run_tokens > _COMPILE_FLOPS,
        "system.graphs": on_gpu and 6 * parameters * micro_rows * length < _GRAPH_FLOPS,
    }
    return config.with_defaults(chosen)
