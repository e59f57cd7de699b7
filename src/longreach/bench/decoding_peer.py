"""Times transformers' `generate` on the same architecture, at the points of one of our sweeps.

It runs as it comes, and on a GPU also at its best: with a static cache, for which it compiles the
step and replays it as a CUDA graph. It uses other libraries' kernels if they are installed.
"""

import gc
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from longreach.bench.decoding_report import Point, Setting, Sweep
from longreach.bench.peers import transformers_model
from longreach.bench.timing import peak_since_last, release_memory, synchronize
from longreach.spec.model import ModelSpec

_UNTIMED_STEPS = 8  # These prefill, compile and capture.


def peer_sweeps(spec: ModelSpec, ours: Sweep, device: torch.device, steps: int) -> Iterator[Sweep]:
    """With random weights, each way of running it."""
    release_memory()
    dtype = ours.dtype.split()[-1]  # The peer's weights are not quantised.
    with device:
        model: Any = transformers_model(spec, getattr(torch, dtype)).eval()
    compiles = device.type == "cuda" and model._can_compile_fullgraph
    for compiled in (False, True)[: 1 + compiles]:
        points, too_large = [], []
        for point in ours.points:
            release_memory()
            try:
                points.append(peer_point(model, point, steps, compiled))
            except torch.OutOfMemoryError:
                too_large.append(Setting(context=point.context, batch=point.batch))
        name = f"{ours.model} in transformers{', compiled' * compiled}"
        size = sum(weight.nbytes for weight in model.parameters())
        yield ours.replace(
            model=name, random_weights=True, dtype=dtype, weight_bytes=size, points=points,
            out_of_memory=too_large,
        )  # fmt: skip


def peer_point(model: Any, ours: Point, steps: int, compiled: bool) -> Point:
    """Greedy decoding, which spares it the sampling that our figure includes."""
    device, first = model.device, ours.context + _UNTIMED_STEPS
    times: list[float] = []

    def clock(ids: Tensor, *_: object, **__: object) -> Tensor:
        if ids.shape[1] == first - 1:
            gc.collect()  # As before our own timed passes. Compiling leaves much to collect.
        if ids.shape[1] in (first, first + steps):
            synchronize(device)
            if not times:
                peak_since_last(device)
            times.append(perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool, device=device)

    prompts = torch.randint(model.config.vocab_size, (ours.batch, ours.context), device=device)
    if compiled:
        torch.compiler.reset()  # Otherwise a second shape would get slower, dynamic code.
    model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=_UNTIMED_STEPS + steps,
        do_sample=False, eos_token_id=None, stopping_criteria=[clock],
        cache_implementation="static" if compiled else None,
    )  # fmt: skip
    step_ms = 1e3 * (times[1] - times[0]) / steps
    return ours.replace(
        step_ms=step_ms,
        tokens_per_second=1e3 * ours.batch / step_ms,
        bandwidth_share=ours.bandwidth_share * ours.step_ms / step_ms,
        peak_bytes=peak_since_last(device),
        prefill_seconds=None,
        prefill_peak_bytes=None,
        graphs=compiled,
    )
