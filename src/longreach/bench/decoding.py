"""Times the engine at a context and a batch size, as a user's requests would run.

A point prefills distinct random prompts, and then times whole steps on the host's clock, with
scheduling, sampling and diffusion's commit included.
"""

import gc
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from longreach.bench.decoding_report import Point, Setting, Sweep
from longreach.bench.timing import hardware, peak_since_last, release_memory, seconds
from longreach.checkpoint.memory import check_fits, free_bytes
from longreach.engine import Engine, Sampling
from longreach.engine.budget import CacheBudget, Options
from longreach.engine.runner import EAGER_CHUNKS
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.network import Output, build_parts
from longreach.network.quantization import quantized
from longreach.ops.compiled.recording import PATIENCE
from longreach.ops.cuda_graphs import release_cached
from longreach.spec.attention import CrossAttention
from longreach.spec.layer import Page
from longreach.spec.model import ModelSpec
from longreach.state import Step
from longreach.state.cache import pages_for

LARGEST_BATCH = 1024
_SETTLING_STEPS = 4
_SKIPPED_CHUNK = 2**17


@dataclass(frozen=True)
class Method:
    """At least `steps` steps are timed, in whole blocks. Without `prefill`, the cache is noise."""

    steps: int = 64
    steps_per_block: int | None = None
    prefill: bool = True


def random_network(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, quantize: str | None = None
) -> Network:
    """Freshly initialised weights, made on the device. Only one block at a time is in float32."""
    check_fits(spec.name, spec.parameter_count(), torch.int8 if quantize else dtype, device)
    release_cached(device)
    with torch.device("meta"):
        network = Network(spec)
    torch.manual_seed(0)
    with device:
        for path, part in build_parts(spec):
            part = part.to(dtype)
            network.set_submodule(path, quantized(part) if quantize else part)
    return network.eval()


def read_bytes(
    spec: ModelSpec, context: int, batch: int, itemsize: int, quantized: bool = False
) -> int:
    """The least that one step must read: the weights that it uses, and each layer's cache."""
    weights, cached = spec.vocab_size * spec.width, spec.state_bytes(context, itemsize)
    for block, site in spec.sites():
        for layer in block.layers().values():
            # Of sparse experts, a token touches only the weights that it multiplies by.
            used = batch * spec.block_size * layer.flops_per_token(site, 0) // 2
            weights += min(used, layer.parameter_count(site))
        if isinstance(block.mixer, CrossAttention):
            shared = site.key_values(block.mixer.kv)
            cached += 2 * shared.heads * shared.head_dim * context * itemsize
    return weights * (1 if quantized else itemsize) + batch * cached


class DecodingBench:
    """Measures one network. `bandwidth` is the device's, in bytes a second."""

    def __init__(self, network: Network, method: Method, bandwidth: float) -> None:
        self._network, self._method, self._bandwidth = network, method, bandwidth
        spec = network.spec
        # The engine refuses more steps than a block has tokens.
        wished = method.steps_per_block or max(1, spec.block_size // 2)
        self._per_block = wished if spec.block_size > 1 else 1
        self._timed = method.steps + -method.steps % self._per_block
        # The first commit comes a block in, and has a graph of its own to capture.
        settling = _SETTLING_STEPS if network.device.type == "cuda" else PATIENCE
        self._untimed = self._per_block + settling
        self._new_tokens = ((self._untimed + self._timed) // self._per_block + 2) * spec.block_size

    def sweep(
        self,
        name: str,
        random_weights: bool,
        contexts: Sequence[int],
        batches: Sequence[int | Literal["max"]],
    ) -> Iterator[Sweep]:
        """The sweep so far, after each of its settings."""
        network = self._network
        floats = str(network.dtype).removeprefix("torch.")
        sweep = Sweep(
            model=name,
            parameters=network.spec.parameter_count(),
            random_weights=random_weights,
            dtype=f"int8 and {floats}" if network.quantization else floats,
            weight_bytes=sum(weight.nbytes for weight in network.parameters()),
            block_size=network.spec.block_size,
            steps_per_block=self._per_block,
            hardware=hardware(network.device),
            copy_bytes_per_second=self._bandwidth,
        )
        for wished in batches:
            for context in contexts:
                release_memory()
                batch = self._largest_batch(context) if wished == "max" else wished
                try:
                    sweep = sweep.replace(points=(*sweep.points, self._point(context, batch)))
                except torch.OutOfMemoryError:
                    setting = Setting(context=context, batch=batch)
                    sweep = sweep.replace(out_of_memory=(*sweep.out_of_memory, setting))
                yield sweep

    def _options(self, context: int, batch: int, memory: int | None = None) -> Options:
        longest = context + self._new_tokens
        return Options(max_batch=batch, max_context=longest, memory=memory, snapshots=0)

    def _holds(self, options: Options) -> bool:
        """Whether an engine with these options would run its whole batch at once."""
        try:
            budget = CacheBudget.plan([self._network], options)
        except LongreachError:
            return False
        spec, tokens = self._network.spec, options.max_context or 0
        pages = options.max_batch * pages_for(tokens + -tokens % spec.block_size)
        return budget.max_batch == options.max_batch and (
            budget.pages > pages or not spec.token_bytes()
        )

    def _largest_batch(self, context: int) -> int:
        """The most requests that the engine's own budget admits together."""
        sizes = range(1, LARGEST_BATCH + 1)
        held = bisect_left(sizes, True, key=lambda b: not self._holds(self._options(context, b)))
        return max(1, held)

    def _engine(self, context: int, batch: int) -> Engine:
        """An engine that is ready to have its prefill timed, or to skip it."""
        network, device = self._network, self._network.device
        # A batch that was asked for by number may use all the memory, without the usual margin.
        free = free_bytes(device) if device.type == "cuda" else None
        options = self._options(context, batch, free)
        if not self._holds(options):
            raise torch.OutOfMemoryError
        if self._method.prefill:
            engine = Engine(network, **dict(options))
            # Compile the kernels that the prefill will use, and capture its graph.
            for _ in range(EAGER_CHUNKS + 1):
                self._submit(engine, min(context, 2 * engine.budget.chunk_tokens), min(batch, 2), 0)
                while engine.busy:
                    _decode(engine, 1)
        else:
            options = options.replace(chunk_tokens=_SKIPPED_CHUNK)
            engine = Engine(_skipping_prefill(network), **dict(options))
            for pages in engine.cache.tensors(Page):
                pages.normal_() if pages.is_floating_point() else pages.zero_()
        return engine

    def _point(self, context: int, batch: int) -> Point:
        network, device, real = self._network, self._network.device, self._method.prefill
        peak_since_last(device)  # Before the warm-up: a replayed graph allocates nothing.
        engine = self._engine(context, batch)
        self._submit(engine, context, batch, self._new_tokens)
        prefill_seconds = seconds(engine.prefill_all, device)  # so that the batch starts in phase
        prefill_peak = peak_since_last(device)
        gc.collect()  # Or a full collection, due after the set-up, may fall in a timed pass.
        seconds(lambda: _decode(engine, self._untimed), device)
        before = engine.statistics()
        elapsed = seconds(lambda: _decode(engine, self._timed), device)
        after = engine.statistics()
        if after.running != batch:
            raise RuntimeError(f"only {after.running} of {batch} requests ran to the end")

        step = elapsed / (after.passes - before.passes)
        needed = read_bytes(
            network.spec, context, batch, network.dtype.itemsize, bool(network.quantization)
        )
        return Point(
            context=context,
            batch=batch,
            step_ms=1e3 * step,
            tokens_per_second=(after.generated_tokens - before.generated_tokens) / elapsed,
            read_bytes=needed,
            bandwidth_share=needed / step / self._bandwidth,
            state_bytes=batch * network.spec.state_bytes(context, network.dtype.itemsize),
            peak_bytes=peak_since_last(device),
            prefill_seconds=prefill_seconds if real else None,
            prefill_peak_bytes=prefill_peak if real else None,
            graphs=after.graphs > 0,
        )

    def _submit(self, engine: Engine, context: int, batch: int, new_tokens: int) -> None:
        spec = engine.spec
        steps = self._per_block if spec.block_size > 1 else None
        generator = torch.Generator().manual_seed(context)
        for row in range(batch):
            prompt = torch.randint(spec.output_vocab_size, (context,), generator=generator).tolist()
            sampling = Sampling(max_tokens=new_tokens, seed=row, ignore_eos=True, steps=steps)
            engine.submit(prompt, sampling)


def _skipping_prefill(network: Network) -> Network:
    """The same weights, but a step that wants no logits costs nothing and writes nothing."""

    def forward(ids: Tensor, step: Step) -> Output:
        if step.wanted is not None and len(step.wanted.index) == 0:
            return Output(ids.new_empty(0, network.spec.width, dtype=network.dtype), {})
        return network(ids, step)

    skipping = copy(network)
    skipping.forward = forward  # type: ignore[method-assign]
    return skipping


def _decode(engine: Engine, steps: int) -> None:
    for _ in range(steps):
        for error in filter(None, (event.error for event in engine.step())):
            out_of_memory = error.startswith(torch.OutOfMemoryError.__name__)
            raise torch.OutOfMemoryError(error) if out_of_memory else LongreachError(error)
