import numpy as np
import pytest
import torch

from longreach import Sampling, load
from longreach.bench.decoding import random_network
from longreach.engine import runner
from longreach.engine.budget import CacheBudget, Options
from tests.engine.oracle import (
    assert_everything_came_back,
    cramped,
    drafting,
    prompt,
    run_together,
    running_ahead,
)
from tests.models import micro_model

CASES = [
    ("sambay-da", None),
    ("mamba2", "ngram"),
    ("samba", "itself"),
    ("cheems", "ngram"),
    ("doge", None),
    ("diffusion-hybrid", None),
]


class EagerGraphs:
    """Stands in for CUDA graphs: the same padded shapes, run again over the captured buffer."""

    def __init__(self, *_):
        self.captured, self.enabled = {}, True

    def capture(self, shape, stages, harmless):
        if shape not in self.captured:
            packed = harmless()
            self.captured[shape] = stages, packed, torch.from_numpy(packed.buffer)
            runner.run_stages(*self.captured[shape])
        return True

    def replay(self, shape, packed):
        stages, harmless, buffer = self.captured[shape]
        buffer.copy_(torch.from_numpy(packed.buffer))
        self.outputs = stages[0](harmless, buffer)
        return buffer, *self.outputs

    def follow(self, shape, stage):
        stages, harmless, buffer = self.captured[shape]
        return stages[stage](harmless, buffer, *self.outputs)


def compare_with_eager(model, draft, monkeypatch, chunk_tokens):
    requests = [
        (
            prompt(3 + 5 * n, n) * 2,
            Sampling(max_tokens=4 + 2 * n, temperature=n % 2, top_k=n % 3 * 20, seed=n, logprobs=1),
        )
        for n in range(7)
    ]
    requests[2] = requests[2][0], requests[2][1].replace(logit_bias={7: 4, 8: 4}, logprobs=None)
    requests[5] = requests[5][0], requests[5][1].replace(repetition_penalty=1.5, min_tokens=9)
    if model.spec.objective == "ar":
        # It outlasts the penalties, so that masks are also applied alone.
        longest = requests[6][1].replace(grammar="start: /[a-c]{21}/", max_tokens=22)
        requests[6] = requests[6][0], longest
    plain = model.engine(max_context=128, graphs=False)
    expected = run_together(running_ahead(plain, False), requests)
    if model.device.type == "cpu":
        monkeypatch.setattr(runner, "Graphs", EagerGraphs)
    monkeypatch.setattr(runner, "EAGER_CHUNKS", 0)
    draft = model if draft == "itself" else draft
    engine = model.engine(draft, max_batch=8, max_context=128, chunk_tokens=chunk_tokens)
    padded = run_together(running_ahead(drafting(engine)), requests)
    for got, want in zip(padded, expected, strict=True):
        assert got.token_ids == want.token_ids
        values = [entry.value for entry in want.logprobs]
        assert [entry.value for entry in got.logprobs] == pytest.approx(values, abs=1e-3)
    assert len(engine._runner._chunk_graphs.captured) > 0
    assert len(engine._runner._pass_graphs.captured) > 1
    assert_everything_came_back(engine)


@pytest.mark.parametrize(("name", "draft"), CASES)
def test_padding_to_a_graphs_shape_changes_nothing(name, draft, monkeypatch):
    compare_with_eager(micro_model(name), draft, monkeypatch, chunk_tokens=48)


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_tokens", [32, 200])
@pytest.mark.parametrize(("name", "draft"), CASES)
def test_graph_replay_equals_eager(name, draft, chunk_tokens, monkeypatch):
    compare_with_eager(micro_model(name).cuda(), draft, monkeypatch, chunk_tokens)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "draft"), [("transformer", None), ("diffusion-hybrid", None)])
def test_pages_that_come_and_go_reach_the_graphs(name, draft, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(runner, "Graphs", EagerGraphs)
    model = micro_model(name).to(device)
    engine, sampling = cramped(model, draft), Sampling(max_tokens=76, seed=1, ignore_eos=True)
    prompts = [prompt(length, length) for length in (250, 253)]
    got = run_together(running_ahead(engine), [(ids, sampling) for ids in prompts])
    assert got == model.complete(prompts, sampling, graphs=False)
    assert engine.statistics().preemptions and engine.statistics().graphs
    assert_everything_came_back(engine)


class ListedGraphs(EagerGraphs):
    def capture(self, shape, run, harmless):
        self.captured[shape] = None
        return True


def warmed_up_runner(model, draft, monkeypatch, **options):
    monkeypatch.setattr(runner, "Graphs", ListedGraphs)
    own = model.engine(draft, max_context=240, snapshots=0, **options)._runner
    own.capture_all()
    return own


def test_warm_up_captures_every_shape_that_a_chunk_can_take(monkeypatch):
    model = micro_model("diffusion-mamba", block_size=24)
    own = warmed_up_runner(model, None, monkeypatch, max_batch=40, chunk_tokens=4080)
    shapes = set(own._chunk_graphs.captured)
    for counts in ([24], [144, 24], [48] * 32, [4080], [2064] + [24] * 8):
        tokens, sequences = shape = own._chunk_shape(sum(counts), len(counts))
        assert shape in shapes and tokens % 24 == 0
        assert tokens >= sum(counts) and sequences >= len(counts)
    assert own._chunk_shape(24 * 33, 33) is None


@pytest.mark.parametrize(
    ("name", "draft", "narrow", "wide"),
    [("mamba2", None, 1, 1), ("mamba2", "ngram", 1, 6), ("diffusion-mamba", None, 4, 8)],
)
def test_warm_up_captures_every_shape_that_a_pass_can_take(name, draft, narrow, wide, monkeypatch):
    own = warmed_up_runner(micro_model(name), draft, monkeypatch, max_batch=70)
    for size in range(1, 71):
        batch = np.zeros(size, own._decoder.table.dtype)
        for count in range(size + 1):
            batch["count"], batch["keep"] = [wide] * count + [narrow] * (size - count), 1
            shape = own._padded_shape(batch)
            assert shape in own._pass_graphs.captured
            assert (shape.counts[:size] >= batch["count"]).all()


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
@pytest.mark.parametrize("lasting", ["engine", "loaded weights", "random weights"])
def test_nothing_that_lasts_pins_a_block_that_graphs_cannot_use(lasting, tmp_path):
    model, card = micro_model("transformer", vocab_size=2**15).cuda(), torch.device("cuda")
    model.save(tmp_path / "model")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(2**30, dtype=torch.uint8, device=card)
    assert torch.cuda.memory_reserved() >= before + 2**30
    match lasting:
        case "engine":
            model.engine(max_batch=4, max_context=4096, snapshots=0)
        case "loaded weights":
            load(tmp_path / "model", card)
        case "random weights":
            random_network(model.spec, card, torch.float32)
    assert torch.cuda.memory_reserved() < before + 2**29


@pytest.mark.gpu
def test_a_budget_does_not_count_on_the_memory_of_other_graphs(monkeypatch):
    network, graph = micro_model("transformer").cuda().network, torch.cuda.CUDAGraph()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**28, 2**36))
    alone = CacheBudget.plan([network], Options())
    with torch.cuda.graph(graph):
        torch.ones(2**28, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() >= 2**28
    assert CacheBudget.plan([network], Options()).pages == alone.pages
    assert 2**27 < alone.pages * 64 * network.spec.token_bytes(4) < 2**28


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
