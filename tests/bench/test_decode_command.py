import gc
import json
import weakref
from pathlib import Path

import pytest
import torch

from longreach.bench import decoding, decoding_peer, timing
from longreach.bench.decoding import DecodingBench, Method, read_bytes
from longreach.engine import Engine, budget
from longreach.errors import LongreachError
from longreach.interop.export import plan_export
from longreach.spec import architecture, preset
from tests.models import micro_model, micro_spec

SAMPLE = Path(__file__).parents[1] / "samples" / "decode-v1.json"


def last_sweep(network, contexts, batches, **method):
    bench = DecodingBench(network, Method(steps=4, **method), bandwidth=1e9)
    *_, sweep = bench.sweep("model", True, contexts, batches)
    return sweep


def test_a_sweep_of_saved_and_random_models_writes_json_and_plots(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e10)
    saved = tmp_path / "saved"
    micro_model("diffusion-mamba").save(saved)
    result = cli(
        *("bench", "decode", saved, "transformer", "--size", "100k", "--context", "16,70"),
        *("--batch", "2", "--steps", "2", "--out", tmp_path, "--device", "cpu", "--json"),
    )
    report = json.loads(result.out)
    assert report == json.loads((tmp_path / "decode.json").read_text())
    assert [sweep["random_weights"] for sweep in report["sweeps"]] == [False, True]
    constant, growing = ([p["state_bytes"] for p in s["points"]] for s in report["sweeps"])
    assert constant[0] == constant[1]
    assert growing[1] / growing[0] == 70 / 16
    for name in ("decode.png", "latency-memory.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_the_set_up_is_collected_before_any_pass_is_timed(monkeypatch):
    happened = []
    for name in ("prefill_all", "step"):
        method = getattr(Engine, name)
        monkeypatch.setattr(Engine, name, lambda e, n=name, m=method: happened.append(n) or m(e))
    monkeypatch.setattr(gc, "collect", lambda: happened.append("collect"))
    last_sweep(micro_model("mamba2").network, [8], [2], prefill=False)
    assert "collect" in happened[happened.index("prefill_all") : happened.index("step")]


def test_the_peers_set_up_is_collected_too(monkeypatch):
    network, happened = micro_model("transformer").network, []
    ours = last_sweep(network, [8], [2], prefill=False)
    model = decoding_peer.transformers_model(network.spec, torch.float32)
    model.register_forward_hook(lambda *_: happened.append("pass"))
    monkeypatch.setattr(gc, "collect", lambda: happened.append("collect"))
    decoding_peer.peer_point(model, ours.points[0], steps=3, compiled=False)
    assert happened[-6:] == ["pass", "collect", "pass", "pass", "pass", "pass"]


def test_the_peer_runs_the_same_points_or_is_refused_first(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e10)
    monkeypatch.setattr("longreach.bench.decoding_report.plot", lambda *_: None)
    options = ["--size", "100k", "--context", "8", "--batch", "2", "--steps", "2", "--peer"]
    options += ["--out", tmp_path, "--device", "cpu", "--json"]
    refused = cli("bench", "decode", "transformer", "sambay", *options)
    assert "sambay, so it has no peer" in refused.err
    assert not (tmp_path / "decode.json").exists()
    ours, theirs = json.loads(cli("bench", "decode", "transformer", *options).out)["sweeps"]
    assert theirs["model"] == "transformer in transformers"
    [point] = theirs["points"]
    assert (point["context"], point["batch"]) == (8, 2)
    assert point["bandwidth_share"] == pytest.approx(
        ours["points"][0]["read_bytes"] / point["step_ms"] / 1e7
    )


@pytest.mark.parametrize(("size", "count"), [("micro", 3_191_396_096), ("tiny", 6_939_037_248)])
def test_granites_shapes_have_their_checkpoints_sizes_and_a_peer(size, count):
    spec = architecture(str(Path(__file__).parents[2] / f"configs/shapes/granite-4-h-{size}.yaml"))
    assert spec.parameter_count() == count
    assert plan_export(spec).format == "granitemoehybrid"


def test_random_weights_that_cannot_fit_are_refused_before_any_is_made(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("longreach.checkpoint.memory.free_bytes", lambda device: 2**30)
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e10)
    result = cli("bench", "decode", "transformer", "--size", "70b", "--out", tmp_path)
    assert "transformer is too large for this machine" in result.err


def test_a_model_is_freed_before_the_next_is_built(cli, tmp_path, monkeypatch):
    built, build = [], decoding.random_network

    def spy(*arguments):
        assert not any(network() for network in built)
        built.append(weakref.ref(network := build(*arguments)))
        return network

    monkeypatch.setattr(decoding, "random_network", spy)
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e10)
    monkeypatch.setattr("longreach.bench.decoding_report.plot", lambda *_: None)
    cli(
        *("bench", "decode", "transformer", "transformer-ls", "--size", "100k", "--context", "8"),
        *("--batch", "1", "--steps", "1", "--out", tmp_path, "--device", "cpu"),
    )
    assert len(built) == 2


@pytest.mark.parametrize(("name", "tokens_a_step"), [("transformer", 3), ("diffusion-hybrid", 6)])
def test_every_request_of_the_batch_advances_in_every_timed_step(name, tokens_a_step):
    [point] = last_sweep(micro_model(name).network, [601], [3]).points
    assert point.tokens_per_second * point.step_ms / 1e3 == pytest.approx(tokens_a_step)
    assert point.bandwidth_share == pytest.approx(point.read_bytes / point.step_ms / 1e6)
    assert point.prefill_seconds > 0


def test_a_skipped_prefill_is_not_reported():
    [point] = last_sweep(micro_model("sambay").network, [2000], [1], prefill=False).points
    assert point.prefill_seconds is None


def test_the_largest_batch_fits_and_the_next_does_not(monkeypatch):
    monkeypatch.setattr(budget, "_spare_memory", lambda *_: 2**20)
    network = micro_model("transformer").network
    [point] = last_sweep(network, [500], ["max"], prefill=False).points
    assert 0.7 * 2**20 < point.state_bytes < 2**20
    larger = last_sweep(network, [500], [point.batch + 1])
    assert not larger.points
    assert [setting.batch for setting in larger.out_of_memory] == [point.batch + 1]


def test_more_steps_than_a_block_has_tokens_are_refused():
    with pytest.raises(LongreachError, match="steps is 5"):
        last_sweep(micro_model("diffusion-mamba").network, [8], [1], steps_per_block=5)


def test_a_step_reads_the_weights_and_a_shared_cache_once_for_each_reader():
    spec = preset("diffusion-attention", "3b")
    weights = spec.parameter_count() - spec.vocab_size * spec.width
    assert read_bytes(spec, 2**18, 1, 2) == pytest.approx(2 * weights + 75.16e9, rel=1e-4)
    spec = micro_spec("samba-yoco")
    assert read_bytes(spec, 101, 1, 2) - read_bytes(spec, 100, 1, 2) == 3 * spec.token_bytes()


def test_a_stored_report_is_shown_again(cli, tmp_path):
    result = cli("bench", "decode", SAMPLE, "--out", tmp_path)
    assert result.code == 0
    assert "random weights" in result.out
    assert (tmp_path / "latency-memory.png").exists()


@pytest.mark.parametrize(
    ("content", "cause"), [('{"version": 2}', "2 is newer"), ("{", "not JSON"), ("{}", "sweeps")]
)
def test_a_bad_report_is_refused(cli, tmp_path, content, cause):
    (tmp_path / "old.json").write_text(content)
    result = cli("bench", "decode", tmp_path / "old.json", "--out", tmp_path)
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mamba", "--context", "1k,x"], "'x'"),
        (["mamba", "--batch", "0"], "'0'"),
        (["mmba"], "mamba"),
    ],
)
def test_bad_arguments_are_named(cli, tmp_path, arguments, cause):
    result = cli("bench", "decode", *arguments, "--out", tmp_path)
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.gpu
def test_on_a_gpu_steps_replay_graphs_and_peaks_are_measured():
    network = micro_model("diffusion-hybrid").to("cuda", torch.bfloat16).network
    [point] = last_sweep(network, [256], [2]).points
    assert point.graphs
    assert point.peak_bytes > point.state_bytes
