"""An architecture's figures, layer by layer, as plain data."""

from collections.abc import Iterator, Sequence
from typing import Any

from longreach.errors import unknown
from longreach.spec.layer import LayerSpec, Page, Site, Storage
from longreach.spec.model import BlockSpec, ModelSpec

_LONGEST_PATTERN = 16


def check_quantization(name: str | None) -> str | None:
    if name not in (None, "int8"):
        raise unknown("quantization", name, ["int8"])
    return name


def summarize(spec: ModelSpec, context: int, itemsize: int) -> dict[str, Any]:
    """Totals and each block's share, for one sequence of `context` tokens."""

    def layer_figures(layer: LayerSpec, site: Site, held: dict[str, Storage]) -> dict[str, Any]:
        return {
            "kind": layer.kind,
            "description": layer.describe(),
            "exports": list(layer.exports(site)),
            "parameters": layer.parameter_count(site),
            "flops_per_token": layer.flops_per_token(site, context),
            "state_bytes": sum(
                entry.nbytes(itemsize) * (context if isinstance(entry, Page) else 1)
                for entry in held.values()
            ),
        }

    return {
        "name": spec.name,
        "width": spec.width,
        "depth": spec.depth,
        "vocab_size": spec.vocab_size,
        "objective": spec.objective,
        "context": context,
        "parameters": spec.parameter_count(),
        "embedding_parameters": spec.embedding_count,
        "quantization": None,
        "weight_bytes": spec.parameter_count() * itemsize,
        "flops_per_token": spec.flops_per_token(context),
        "state_bytes": spec.state_bytes(context, itemsize),
        "state_bytes_fixed": spec.slot_bytes(itemsize),
        "state_bytes_per_token": spec.token_bytes(itemsize),
        "blocks": [
            {
                role: layer_figures(layer, site, held if role == "mixer" else {})
                for role, layer in block.layers().items()
            }
            for (block, site), held in zip(spec.sites(), spec.storage(), strict=True)
        ],
        "spec": spec.model_dump(mode="json"),
    }


def repeats(blocks: Sequence[BlockSpec]) -> Iterator[tuple[int, int, int]]:
    """The stack as runs (start, period, times), each as long as it can be."""
    start = 0
    while start < len(blocks):
        best = (1, 1)
        for period in range(1, _LONGEST_PATTERN + 1):
            end = start + period
            while end < len(blocks) and blocks[end] == blocks[end - period]:
                end += 1
            times = (end - start) // period
            if times > 1 and period * times > best[0] * best[1]:
                best = (period, times)
        yield start, *best
        start += best[0] * best[1]
