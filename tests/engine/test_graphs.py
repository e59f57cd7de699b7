import pytest
import torch

from longreach import Sampling
from longreach.engine import runner
from longreach.engine.buckets import ChunkBuckets, PassBuckets
from tests.engine.oracle import assert_everything_came_back, prompt, run_together, running_ahead
from tests.models import micro_model

CASES = [
    ("sambay-da", None),
    ("mamba2", "ngram"),
    ("samba", "itself"),
    ("cheems", "ngram"),
    ("doge", None),
    ("diffusion-hybrid", None),
]


class EagerGraphs(dict):
    """Stands in for CUDA graphs: the same padded shapes, run again at every replay."""

    def __init__(self, *_):
        super().__init__()

    def capture(self, shape, forward, harmless):
        if shape not in self:
            packed = harmless()
            forward(packed, packed.buffer)
            self[shape] = forward, packed
        return True

    def replay(self, shape, packed):
        forward, captured = self[shape]
        return forward(captured, packed.buffer)


def compare_with_eager(model, draft, monkeypatch, chunk_tokens):
    requests = [
        (
            prompt(3 + 5 * n, n) * 2,
            Sampling(max_tokens=4 + 2 * n, temperature=n % 2, top_k=n % 3 * 20, seed=n, logprobs=1),
        )
        for n in range(7)
    ]
    plain = model.engine(max_context=128, graphs=False)
    expected = run_together(running_ahead(plain, False), requests)
    if model.device.type == "cpu":
        monkeypatch.setattr(runner, "Graphs", EagerGraphs)
    monkeypatch.setattr(runner, "EAGER_CHUNKS", 0)
    draft = model if draft == "itself" else draft
    engine = model.engine(draft, max_batch=8, max_context=128, chunk_tokens=chunk_tokens)
    padded = run_together(running_ahead(engine, not draft), requests)
    for got, want in zip(padded, expected, strict=True):
        assert got.token_ids == want.token_ids
        values = [entry.value for entry in want.logprobs]
        assert [entry.value for entry in got.logprobs] == pytest.approx(values, abs=1e-3)
    assert len(engine._runner._chunk_graphs) > 0
    assert len(engine._runner._pass_graphs) > 1
    assert_everything_came_back(engine)


@pytest.mark.parametrize(("name", "draft"), CASES)
def test_padding_to_a_graphs_shape_changes_nothing(name, draft, monkeypatch):
    compare_with_eager(micro_model(name), draft, monkeypatch, chunk_tokens=48)


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_tokens", [32, 200])
@pytest.mark.parametrize(("name", "draft"), CASES)
def test_graph_replay_equals_eager(name, draft, chunk_tokens, monkeypatch):
    compare_with_eager(micro_model(name).cuda(), draft, monkeypatch, chunk_tokens)


def test_warm_up_captures_every_shape_that_a_chunk_can_take():
    buckets = ChunkBuckets(max_batch=40, block_size=24, most_tokens=4080)
    shapes = set(buckets)
    for counts in ([24], [144, 24], [48] * 32, [4080], [2064] + [24] * 8):
        shape = buckets.fit(counts)
        assert shape in shapes and shape.tokens % 24 == 0
        assert shape.tokens >= sum(counts) and shape.sequences >= len(counts)
    assert buckets.fit([24] * 33) is None


@pytest.mark.parametrize(("size", "drafts", "wide"), [(1, 0, 1), (1, 4, 6), (32, 0, 64)])
def test_warm_up_captures_every_shape_that_a_pass_can_take(size, drafts, wide):
    buckets = PassBuckets(70, size, size > 1, drafts)
    shapes = set(buckets)
    for batch in range(1, 71):
        for count in range(batch + 1):
            counts = [wide] * count + [size] * (batch - count)
            shape = buckets.fit(counts)
            assert shape in shapes and len(shape.counts) >= batch
            assert all(room >= need for room, need in zip(shape.counts, counts, strict=False))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sambay", "diffusion-hybrid"])
def test_after_warm_up_200_new_lengths_compile_and_capture_nothing(name, monkeypatch):
    import triton

    engine = micro_model(name).to("cuda", torch.bfloat16).engine(max_batch=4, max_context=8192)
    engine.warm_up()
    graphs, compiled = engine.statistics().graphs, []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    frames = dict(torch._dynamo.utils.counters["frames"])
    for index, length in enumerate([*range(1, 141), *range(150, 6150, 100)]):
        engine.submit(prompt(length, length), Sampling(max_tokens=2, top_p=0.9))
        if index % 7 < 3:
            list(engine.drain())
    list(engine.drain())
    assert compiled == []
    assert engine.statistics().graphs == graphs
    assert dict(torch._dynamo.utils.counters["frames"]) == frames


@pytest.mark.gpu
def test_a_layer_that_waits_for_the_device_runs_without_graphs(caplog):
    model = micro_model("mamba2").cuda()
    expected = model.generate("a", max_tokens=8, seed=0)

    def wait(_, arguments):
        arguments[0].sum().item()

    model.network.register_forward_pre_hook(wait)
    assert model.generate("a", max_tokens=8, seed=0) == expected
    assert "without CUDA graphs" in caplog.text
    assert torch.randn(4, device="cuda").isfinite().all()
