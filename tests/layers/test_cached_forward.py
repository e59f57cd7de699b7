"""On a GPU, a cached step waits for nothing, compiles for no new length, and can be captured."""

from dataclasses import replace

import pytest
import torch

from longreach.state import Cache
from longreach.state.cache import PAGE_SIZE
from tests.models import micro_model

pytestmark = pytest.mark.gpu
PRESETS = ["sambay-da", "mamba2", "diffusion-hybrid"]


def prepared(name):
    """A network, a cache full of NaN, and two open sequences."""
    network = micro_model(name).to("cuda", torch.bfloat16).network
    cache = Cache(network.spec, 2, 4096 // PAGE_SIZE, network.dtype, network.device)
    for block in cache.storage:
        for held in block.values():
            held.fill_(torch.nan)
    return network, cache, [cache.open(), cache.open()]


@torch.no_grad()
def feed(network, cache, sequences, counts, keep, debug_mode="default"):
    step = cache.step(sequences, counts, keep)
    ids = torch.randint(200, (sum(counts),), device="cuda")
    torch.cuda.set_sync_debug_mode(debug_mode)
    try:
        hidden = network(ids, step).hidden
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for sequence, kept in zip(sequences, keep, strict=True):
        sequence.length += kept
    assert hidden.isfinite().all()


@pytest.mark.parametrize("name", PRESETS)
def test_new_lengths_neither_compile_nor_wait(name, monkeypatch):
    from triton import knobs

    network, cache, sequences = prepared(name)
    for count in (1, 2, 4, 8, 16, 32, 64, 128):
        for keep in {0, count // 8 * 4, count // 4 * 4}:
            feed(network, cache, sequences[:1], [count], [keep])
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw["repr"]))
    for count in range(1, 200, 7):
        keep = [count // 8 * 4, 0]
        feed(network, cache, sequences, [count, count % 5], keep, debug_mode="error")
    assert compiled == []


@pytest.mark.parametrize("name", PRESETS)
@torch.no_grad()
def test_a_graph_follows_the_lengths_on_the_device(name):
    network, cache, sequences = prepared(name)
    size = network.spec.block_size
    ids = torch.randint(200, (2 * size,), device="cuda")

    def padded_step():
        step = cache.step(sequences, [size, size], [0, 0])
        pages = torch.nn.functional.pad(step.history.pages, (0, 9 - step.history.pages.shape[1]))
        return replace(step, history=replace(step.history, pages=pages, keeps="some", longest=9999))

    captured, graph = padded_step(), torch.cuda.CUDAGraph()
    network(ids, replace(captured))
    with torch.cuda.graph(graph):
        hidden = network(ids, captured).hidden
    for counts in ([4, 60], [200, 8]):
        feed(network, cache, sequences, counts, counts)
        step = padded_step()
        captured.positions.copy_(step.positions)
        captured.history.pages.copy_(step.history.pages)
        captured.history.lengths.copy_(step.history.lengths)
        graph.replay()
        assert torch.equal(hidden, network(ids, step).hidden)
