import pytest
import torch

from longreach import Sampling
from longreach.engine import runner
from longreach.engine.graphs import Buckets
from tests.engine.oracle import assert_everything_came_back, prompt
from tests.models import micro_model

CASES = [
    ("sambay-da", None),
    ("mamba2", "ngram"),
    ("samba", "itself"),
    ("cheems", "ngram"),
    ("diffusion-hybrid", None),
]


class EagerGraphs:
    """Stands in for CUDA graphs: the same padded shapes, run again at every replay."""

    def __init__(self):
        self.captured = {}

    def capture(self, forward, shape, harmless):
        forward(harmless.views(harmless.buffer), shape)
        self.captured[shape] = forward, harmless
        return True

    def replay(self, shape, packed):
        forward, harmless = self.captured[shape]
        return forward(harmless.views(packed.buffer), shape)


def compare_with_eager(model, draft):
    prompts = [prompt(3 + 5 * index, index) * 2 for index in range(7)]
    settings = [
        Sampling(max_tokens=4 + 2 * n, temperature=n % 2, top_k=n % 3 * 20, seed=n, logprobs=1)
        for n in range(7)
    ]
    expected = model.complete(prompts, settings, graphs=False, overlap=False)
    draft = model if draft == "itself" else draft
    engine = model.engine(draft, max_batch=8, max_context=128, chunk_tokens=32, overlap=True)
    for ids, sampling in zip(prompts, settings, strict=True):
        engine.submit(ids, sampling)
    events = list(engine.drain())
    for index, plain in enumerate(expected):
        entries = [entry for e in events if e.request == index for entry in e.logprobs]
        assert [entry.token_id for entry in entries] == plain.token_ids
        values = [entry.value for entry in plain.logprobs]
        assert [entry.value for entry in entries] == pytest.approx(values, abs=1e-3)
    assert engine.statistics().graphs > 1
    assert_everything_came_back(engine)


@pytest.mark.parametrize(("name", "draft"), CASES)
def test_padding_to_a_graphs_shape_changes_nothing(name, draft, monkeypatch):
    monkeypatch.setattr(runner, "graphs_for", lambda _: EagerGraphs())
    compare_with_eager(micro_model(name), draft)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "draft"), CASES)
def test_graph_replay_equals_eager(name, draft):
    compare_with_eager(micro_model(name).cuda(), draft)


@pytest.mark.parametrize(("size", "drafts", "wide"), [(1, 0, 1), (1, 4, 6), (32, 0, 64)])
def test_warm_up_captures_every_shape_that_a_pass_can_take(size, drafts, wide):
    buckets = Buckets(70, size, size > 1, drafts)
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
