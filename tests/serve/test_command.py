"""The official client against the command's own process."""

import json
import re
import signal

import pytest
import torch

import longreach
from longreach.serve.server import Server
from longreach.spec import ModelSpec
from longreach.state.cache import Cache
from tests.hub import SMOL, require
from tests.interop.checkpoints import reference_model
from tests.models import micro_model
from tests.serve.servers import process
from tests.text.folders import tokenizer_folder

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"temperature": 0, "max_tokens": 8}


def texts(served, prompt, **settings):
    create = served.client.completions.create
    whole = create(model="m", prompt=prompt, **settings).choices[0].text
    chunks = create(model="m", prompt=prompt, stream=True, **settings)
    return [whole, "".join(chunk.choices[0].text for chunk in chunks)]


@pytest.mark.parametrize("name", ["sambay", "diffusion-hybrid"])
def test_it_answers_as_generate_does_and_drains_on_sigterm(name, tmp_path):
    model = micro_model(name)
    model.save(tmp_path)
    with process(tmp_path, "--max-context", "1k") as served:
        for settings in (GREEDY, {"seed": 3, "max_tokens": 12}):
            assert texts(served, "Once", **settings) == [model.generate("Once", **settings)] * 2
        stream = served.client.completions.create(
            model="m",
            prompt="a",
            max_tokens=120,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        next(stream)
        served.child.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 120
        assert served.child.wait(60) == 0


@pytest.mark.hub
def test_a_real_chat_model(cli):
    require(source := SMOL, "model.safetensors")
    model = longreach.load(source, dtype="float32")
    question = "What is the capital of France?"
    options = ["--chat", "--prompt", question, "--temperature", 0, "--max-tokens", 8, "--json"]
    chat = cli("generate", source, *options)
    with process(source, "--max-context", "512", "--max-batch", "2") as served:
        assert texts(served, "Paris is", **GREEDY) == [model.generate("Paris is", **GREEDY)] * 2

        def ask(content, **options):
            messages = [{"role": "user", "content": content}]
            return served.client.chat.completions.create(
                model="m", messages=messages, **GREEDY | options
            )

        answer = ask(question, logprobs=True).choices[0]
        assert "Paris" in answer.message.content
        assert answer.message.content == json.loads(chat.out)["text"]
        assert "".join(entry.token for entry in answer.logprobs.content) == answer.message.content
        streamed = "".join(c.choices[0].delta.content for c in ask(question, stream=True))
        assert streamed == answer.message.content
        # As a special token, the spelling would add one token; as text it adds several.
        plain, spelled = (ask(text, max_tokens=1).usage for text in ("Hi", "Hi<|im_end|>"))
        assert spelled.prompt_tokens > plain.prompt_tokens + 3


@pytest.mark.parametrize(("options", "noted"), [([], True), (["--max-context", 64], False)])
def test_it_notes_a_checkpoints_stated_context(options, noted, cli, tmp_path, monkeypatch):
    reference_model("llama", max_position_embeddings=48, vocab_size=257).save_pretrained(tmp_path)
    micro_model("transformer").tokenizer.save(tmp_path)
    monkeypatch.setattr(Server, "run", lambda server, announce: announce())
    result = cli("serve", tmp_path, "--port", 0, "--cache-gb", 0.01, "--device", "cpu", *options)
    assert result.code == 0 and "Ready at" in result.err
    assert ("states a context of 48 tokens" in result.err) == noted


@pytest.fixture
def start(cli, tmp_path, monkeypatch):
    """Runs the command on a preset, as far as its `Ready`."""
    monkeypatch.setattr(Server, "run", lambda server, announce: announce())

    def start(name, *options):
        micro_model(name).save(tmp_path)
        return cli("serve", tmp_path, "--port", 0, "--device", "cpu", *options)

    return start


@pytest.mark.parametrize("name", ["sambay", "mamba2", "transformer"])
def test_what_it_says_the_cache_holds_fits_the_budget(name, start):
    said, spec = start(name, "--max-batch", 2, "--cache-gb", 0.01).err, micro_model(name).spec
    held = {
        unit: int(n) for n, unit in re.findall(r"(\d+) (tokens in|idle)", said.replace(",", ""))
    }
    costs = {"tokens in": spec.token_bytes(4), "idle": spec.slot_bytes(4)}
    assert held.keys() == {unit for unit, cost in costs.items() if cost}
    assert 0.9e7 < sum(count * costs[unit] for unit, count in held.items()) <= 1e7
    assert "--cache-gb" not in said


def test_it_notes_a_batch_that_the_cache_cannot_hold(start):
    said = start("sambay", "--max-batch", 1000, "--cache-gb", 0.001).err
    batch = re.search(r"lowers --max-batch from 1000 to (\d+);", said)[1]
    assert f"/v1: {batch} sequences at once" in said


def test_it_notes_a_cache_larger_than_the_free_memory(start):
    result = start("mamba2", "--cache-gb", 99_000)
    assert result.code == 0
    assert re.search(r"--cache-gb is 99000, but cpu has [\d.,]+ GB free", result.err)


@pytest.mark.parametrize("options", [[], ["--max-context", "64k"]])
def test_a_cache_too_small_for_one_request_names_its_flag(options, start, monkeypatch):
    monkeypatch.setattr(ModelSpec, "slot_bytes", lambda spec, itemsize=4: 2**20)
    result = start("mamba2", "--cache-gb", 0.001, *options)
    assert result.code == 2 and "needs 2.0 MiB" in result.err and "--cache-gb" in result.err
    assert ("65,536 tokens" in result.err) == ("fewer tokens" in result.err) == bool(options)


def test_a_cache_that_the_device_cannot_allocate_gets_one_message(start, monkeypatch):
    def allocate(cache, entry):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Cache, "_allocate", allocate)
    result = start("mamba2", "--cache-gb", 1)
    assert (result.code, len(result.err.splitlines())) == (2, 1)
    assert "the cache does not fit" in result.err and "set --cache-gb below" in result.err


def test_flags_reach_the_server(cli, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(Server, "__init__", lambda server, *given: started.append(given))
    monkeypatch.setattr(Server, "run", lambda server, announce: None)
    micro_model("mamba2").save(tmp_path)
    command = ["serve", tmp_path, "--port", 0, "--cache-gb", 0.01, "--device", "cpu"]
    result = cli(*command, "--no-prefix-reuse", "--cors-origin", "http://a:1", "--cors-origin", "*")
    [(service, _, _, origins)] = started
    assert origins == ["http://a:1", "*"]
    assert "tools are described in the system message" in result.err
    engine = service.worker.engine
    for _ in range(2):
        engine.submit([1] * 300, longreach.Sampling(max_tokens=1))
        assert [event.cached_tokens for event in engine.drain()] == [0]
    assert "with no path" in cli(*command, "--cors-origin", "http://a/").err


def test_bench_serve_loads_a_server_or_starts_one(cli, server, tmp_path):
    load = ["--requests", 4, "--concurrency", 2, "--prompt-tokens", 8, "--max-tokens", 5, "--json"]
    subwords = ["--tokenizer", tokenizer_folder(tmp_path), "--schema-share", 0.5]
    for target in (
        ["--url", server.url],
        ["mamba2", "--size", "100k", "--device", "cpu", *subwords],
    ):
        report = json.loads(cli("bench", "serve", *target, *load).out)
        assert (report["requests"], report["failed"]) == (4, 0)
        assert report["tokens_per_second"] * report["seconds"] == pytest.approx(20)
        assert 0 < report["first_token_ms"]["median"] <= report["request_ms"]["p99"]
    assert report["share_of_engine"] > 0
    refused = cli("bench", "serve", "--url", server.url, "--requests", 1, "--max-tokens", 10**6)
    assert (refused.code, "context limit" in refused.err) == (2, True)


def test_bench_serve_names_a_bad_url_and_gives_up_in_time(cli, server):
    assert "must begin with http://" in cli("bench", "serve", "--url", server.url[7:]).err
    endless = ["--concurrency", 1, "--max-tokens", 90_000, "--timeout", 1]
    late = cli("bench", "serve", "--url", server.url, *endless)
    assert (late.code, "within 1 seconds" in late.err) == (2, True)
    server.wait_until_idle()
