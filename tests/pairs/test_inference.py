"""Features of generation and serving together: each pair works, or is refused by name."""

import io
import json
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM

import longreach
import longreach.hf
from longreach import LongreachError, Model, Sampling
from longreach.convert.layouts import Doge, Hybrid, Layout, SambaY
from longreach.network.quantization import quantized
from longreach.ops import gated_attention
from longreach.serve.chats import Chats
from longreach.serve.protocol import ChatBody
from longreach.spec import MLP, Attention, BlockSpec, ModelSpec, Rope
from longreach.testing import random_model
from longreach.text import Conversation, encode_conversations
from longreach.text.chat import OPENING_TOKENS
from tests.engine.oracle import (
    assert_everything_came_back,
    cramped,
    drafting,
    greedy,
    prompt,
    run,
    run_together,
    running_ahead,
)
from tests.models import micro_spec, without_repeats
from tests.serve.families import FAMILIES, TOOLS, WEATHER, model_of, tokenizer_of
from tests.serve.servers import running
from tests.serve.test_tools import ASK, HISTORY

_BLOCK = BlockSpec(
    mixer=Attention(heads=4, kv_heads=2, head_dim=8, rope=Rope()), ffn=MLP(hidden=32)
)
TEACHER = ModelSpec(vocab_size=257, width=32, blocks=[_BLOCK] * 6)
# Each has sinks, and all but the Doge have pages too.
LAYOUTS = {
    "sambay": SambaY(window=6, sinks=2, caches=2),
    "hybrid": Hybrid(window=6, sinks=1, recurrence="gated-deltanet"),
    "doge": Doge(keep_window=12, recent=0.5, sinks=2),
}
GREEDY = Sampling(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
LORA_RUN = Path(__file__).parents[1] / "samples" / "run-v2"


@cache
def student(form):
    """A converted architecture with random weights, by words such as `doge diffusion int8`."""
    layout, *others = form.split()
    spec = without_repeats(LAYOUTS[layout].student(TEACHER))
    model = random_model(Layout().denoiser(spec) if "diffusion" in others else spec)
    if "int8" in others:
        quantized(model.network)
    return model


def forms(*usual, layouts=tuple(LAYOUTS), objectives=("", " diffusion")):
    """Every form, of which only the `usual` ones are in the quick suite."""
    names = [f"{a}{b}{c}" for a in layouts for b in objectives for c in ("", " int8")]
    assert set(usual) <= set(names)
    marked = [pytest.param(n, marks=() if n in usual else pytest.mark.slow) for n in names]
    return pytest.mark.parametrize("form", marked)


def stepwise(model, sampling=GREEDY):
    """One token a denoising step, as the oracle reveals them."""
    return sampling.replace(steps=4) if model.spec.objective == "diffusion" else sampling


def assert_greedy(model, ids, completion):
    tokens, scores = greedy(model, ids, len(completion.token_ids))
    assert completion.token_ids == tokens and len(tokens) == GREEDY.max_tokens
    assert [entry.value for entry in completion.logprobs] == pytest.approx(scores, abs=1e-3)


@forms("sambay int8", "doge", "hybrid diffusion int8")
def test_a_converted_model_continues_a_state_from_a_file(form, tmp_path):
    model, document = student(form), prompt(28)
    model([document], state := model.new_state(), last=0)
    state.save(tmp_path / "state")
    model.save(tmp_path / "model")
    again, questions = longreach.load(tmp_path / "model"), [prompt(3, 1), prompt(9, 2)]
    answers = again.complete(questions, stepwise(model), state=again.load_state(tmp_path / "state"))
    for question, answer in zip(questions, answers, strict=True):
        assert_greedy(model, document + question, answer)


@pytest.mark.parametrize("form", ["doge", "doge int8"])
@torch.no_grad()
def test_after_a_run_of_one_token_paths_differ_only_by_the_rounding_of_gates(form, monkeypatch):
    """Past the first block such gates tie, so their last bit decides which keys are kept."""
    model, ids = student(form), [0] * 20 + prompt(17)
    attend, of_one_pass = gated_attention.attend, {}

    def with_the_same_gates(q, k, v, gates, masking, storage, step, *others):
        if step.history is None:
            of_one_pass[id(masking)] = gates
        same = of_one_pass[id(masking)][step.positions]
        torch.testing.assert_close(gates, same, rtol=2e-6, atol=0)
        return attend(q, k, v, same, masking, storage, step, *others)

    monkeypatch.setattr(gated_attention, "attend", with_the_same_gates)
    expected, state = model([ids]), model.new_state()
    found = [model([part], state) for part in (ids[:20], *([token] for token in ids[20:]))]
    assert len(of_one_pass) == model.spec.depth
    torch.testing.assert_close(torch.cat(found, 1), expected, rtol=0, atol=1e-4)


@forms("sambay int8", "doge", objectives=[""])
@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_drafts_change_no_token_after_a_state(form, draft):
    model, document, question = student(form), prompt(20), prompt(3, 1) * 3
    model([document], state := model.new_state(), last=0)
    engine = drafting(model.engine(model if draft == "itself" else draft, max_context=64))
    assert_greedy(model, document + question, run(engine, question, GREEDY, state=state))
    assert engine.statistics().drafted_tokens
    # The state's ids are unknown to the engine, so no other prompt may take it for a prefix.
    assert not run(engine, [0] * len(document) + question, GREEDY).cached_tokens


@forms("hybrid int8", objectives=[""])
def test_a_student_and_its_teacher_draft_for_each_other_under_a_schema(form):
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 3, "maxItems": 3}
    sampling = Sampling(max_tokens=32, seed=1, json_schema=schema)
    pair = student(form), random_model(TEACHER.replace(blocks=[_BLOCK]))
    for model, draft in pair, pair[::-1]:
        engine = drafting(model.engine(draft, max_batch=1, max_context=64))
        reply = run(engine, [1, 2], sampling)
        jsonschema.validate(json.loads(reply.text), schema)
        assert reply.token_ids == model.complete([[1, 2]], sampling)[0].token_ids
        assert engine.statistics().drafted_tokens


@forms("sambay", "hybrid diffusion int8", layouts=["sambay", "hybrid"])
def test_sinks_outlast_preemption(form):
    model, sampling = student(form), Sampling(max_tokens=78, seed=3, ignore_eos=True)
    prompts, engine = [prompt(253, 1), prompt(250, 2)], running_ahead(cramped(student(form)))
    found = run_together(engine, [(ids, sampling) for ids in prompts])
    assert [c.token_ids for c in found] == [c.token_ids for c in model.complete(prompts, sampling)]
    assert engine.statistics().preemptions
    assert_everything_came_back(engine)


@forms("sambay int8", "doge diffusion")
def test_sinks_outlast_prefix_reuse(form):
    model, document = student(form), prompt(72)
    engine = model.engine(max_context=128, memory=2**24)
    run(engine, document + prompt(5, 1), stepwise(model), boundaries=[72])
    second = run(engine, ids := document + prompt(6, 2), stepwise(model))
    assert second.cached_tokens == 72
    assert_greedy(model, ids, second)


@forms("sambay", "doge diffusion")
def test_a_converted_model_exports_to_the_wrapper_or_in_8_bits(form, cli, tmp_path):
    model, ids = student(form), prompt(9)
    student(form.removesuffix(" int8")).save(tmp_path / "in")
    options = ["--quantize", "int8"] * form.endswith("int8")
    result = cli("export", tmp_path / "in", "--out", tmp_path / "out", *options, "--json")
    assert json.loads(result.out)["format"] == ("int8" if options else "wrapper")
    [reply] = longreach.load(tmp_path / "out").complete([ids], stepwise(model))
    assert_greedy(model, ids, reply)
    if not options:
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        penalised = {"repetition_penalty": 1.5, "temperature": 0}
        [ours] = model.complete([ids], Sampling(max_tokens=12, min_tokens=12, **penalised))
        found = theirs.generate(
            torch.tensor([ids]), max_new_tokens=12, min_new_tokens=12, repetition_penalty=1.5
        )
        assert found[0, 9:].tolist() == ours.token_ids != reply.token_ids


@pytest.mark.parametrize("setting", [{"suppress_tokens": [3]}, {"num_beams": 2}, {"min_length": 9}])
def test_the_wrapper_names_a_setting_that_denoising_lacks(setting):
    config = longreach.hf.LongreachConfig(student("doge diffusion").spec)
    with pytest.raises(LongreachError, match=f"cannot generate with {min(setting)}"):
        longreach.hf.LongreachForCausalLM(config).generate(torch.tensor([[1]]), **setting)


def test_the_wrapper_says_how_to_open_adapters():
    with pytest.raises(LongreachError, match=r"only LoRA's adapters.*longreach export"):
        AutoModelForCausalLM.from_pretrained(LORA_RUN / "model")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("diffusion", ["generate", "--draft", "ngram"], "--draft is for autoregressive"),
        ("diffusion", ["serve", "--port", 0, "--draft", "ar"], "--draft is for autoregressive"),
        ("diffusion", ["generate", "--json-schema", "{}"], "--json-schema is for autoregressive"),
        ("ar", ["generate", "--threshold", 0.5], "--threshold is for diffusion"),
        ("ar", ["generate", "--draft", "diffusion"], "--draft must be autoregressive"),
        ("ar", ["serve", "--port", 0, "--draft", "words"], "needs the same tokenizer"),
    ],
)
def test_a_command_refuses_a_pair_before_it_reads_weights(
    source, arguments, message, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    models = {"ar": student("doge"), "diffusion": student("doge diffusion")}
    for name, model in (models | {"words": model_of("described")}).items():
        model.save(name)
        Path(name, "model.safetensors").unlink()
    result = cli(arguments[0], source, *arguments[1:])
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize("name", FAMILIES)
def test_a_conversation_with_tools_is_learnt_as_it_is_served(name):
    tokenizer, messages = tokenizer_of(name), [*HISTORY, {"role": "assistant", "content": "Wet."}]
    [learnt] = encode_conversations(tokenizer, [Conversation(messages, TOOLS)])
    body = ChatBody(messages=messages, tools=TOOLS, add_generation_prompt=False)
    assert learnt.ids == Chats(tokenizer, False, True).prompt(body, 4096).ids
    scored = b"".join(
        tokenizer.spelling.bytes(token) for token, own in zip(*learnt, strict=True) if own
    ).decode()
    assert all(part in scored for part in ("weather", "get-time", "Wet."))
    assert not any(part in scored for part in ("Weather?", "maxLength", "noon", "rain"))


def test_a_lora_run_in_8_bits_calls_a_tool():
    with running(longreach.load(LORA_RUN, quantize="int8"), warm_up=lambda: None) as served:
        served.wait_until_ready()
        named = {"type": "function", "function": {"name": "weather"}}
        create = served.client.chat.completions.create
        reply = create(model="m", messages=ASK, tools=TOOLS, tool_choice=named, seed=0)
    [call] = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


def test_a_recurrent_state_is_reused_though_the_template_drops_thoughts(cli, tmp_path, monkeypatch):
    tokenizer = tokenizer_of("qwen3.5")
    model = Model(random_model(micro_spec("mamba2", vocab_size=tokenizer.size)).network, tokenizer)
    # The last message is too short for the snapshots that the engine takes unasked.
    system, question = "to be or not " * 50, "is it? " * 12
    with running(model, warm_up=lambda: None) as served:
        served.wait_until_ready()
        create = served.client.chat.completions.create
        messages, usages = [{"role": "system", "content": system}], []
        for _ in range(3):
            messages = [*messages, {"role": "user", "content": question}]
            reply = create(model="m", messages=messages, max_tokens=2)
            messages.append(reply.choices[0].message)
            usages.append(reply.usage)
    assert usages[2].prompt_tokens_details.cached_tokens == usages[1].prompt_tokens - OPENING_TOKENS
    model.save(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{question}\n" * 3))
    result = cli("generate", tmp_path, "--chat", "--system", system, "--max-tokens", 2, "--json")
    printed = json.loads(result.out)
    second = tokenizer.encode_chat(printed["messages"][:4])
    assert printed["cached_tokens"] == len(second) - OPENING_TOKENS
