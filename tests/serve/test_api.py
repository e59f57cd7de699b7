import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.models import micro_model
from tests.serve.servers import running

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"model": "m", "temperature": 0, "max_tokens": 12}
HELLO = [{"role": "user", "content": "Hello"}]


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == ["m"]
    assert server.client.models.retrieve("m").max_model_len == 100_000
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        server.client.completions.create(model="other", prompt="a")


def test_batches_of_prompts_and_choices_keep_their_order(server, hybrid):
    prompts = ["one", [116, 119, 111]]
    answer = server.client.completions.create(prompt=prompts, n=2, model="m", seed=5, max_tokens=6)
    expected = [
        hybrid.complete([prompt], hybrid.sampling(max_tokens=6, seed=seed))[0]
        for prompt in ("one", "two")
        for seed in (5, 6)
    ]
    texts = [completion.text for completion in expected]
    assert [(c.index, c.text) for c in answer.choices] == list(enumerate(texts))
    assert len(set(texts)) == 4
    lengths = [len(completion.token_ids) for completion in expected]
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (6, 6 + sum(lengths))
    Completion.model_validate(answer.to_dict())


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(server, hybrid, stream):
    whole = hybrid.generate("abc", max_tokens=40, seed=1)
    stop = next(letter for letter in whole[5:] if letter.isascii() and letter not in whole[:5])
    answer = server.client.completions.create(
        model="m", prompt="abc", max_tokens=40, seed=1, stop=stop, stream=stream
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == whole[: whole.index(stop)]
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_echoed_log_probabilities_are_the_models(server, hybrid):
    prompt = "aé b"
    ids = torch.tensor([list(prompt.encode())])
    expected = hybrid(ids)[0, :-1].log_softmax(-1).detach()
    [choice] = server.client.completions.create(
        model="m", prompt=prompt, echo=True, logprobs=2, max_tokens=0
    ).choices
    scores = choice.logprobs
    assert choice.text == prompt
    assert scores.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert scores.text_offset == [0, 1, 1, 2, 3]
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    chosen = expected.gather(1, ids[0, 1:, None]).flatten().tolist()
    assert scores.token_logprobs[1:] == pytest.approx(chosen, abs=1e-4)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


def test_offsets_count_the_special_tokens_that_a_prompt_spells(server):
    [choice] = server.client.completions.create(
        model="m", prompt="a<|endoftext|>b", echo=True, logprobs=0, max_tokens=1, temperature=0
    ).choices
    assert choice.logprobs.tokens[:3] == ["a", "<|endoftext|>", "b"]
    assert choice.logprobs.text_offset == [0, 1, 14, 15]


def test_a_streamed_chat_adds_up_to_the_whole_one(server):
    options = {"model": "m", "seed": 2, "logprobs": True, "top_logprobs": 3}
    whole = server.client.chat.completions.create(messages=HELLO, max_tokens=9, **options)
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    *chunks, last = server.client.chat.completions.create(
        messages=[{"role": "user", "content": parts}],
        max_completion_tokens=9,
        stream=True,
        stream_options={"include_usage": True},
        **options,
    )
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in [*chunks, last]:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    [choice], deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert (deltas[0].delta.role, deltas[-1].finish_reason) == ("assistant", "length")
    assert "".join(delta.delta.content for delta in deltas) == choice.message.content
    scored = [entry for delta in deltas for entry in delta.logprobs.content]
    assert [entry.bytes for entry in scored] == [entry.bytes for entry in choice.logprobs.content]
    assert [len(entry.top_logprobs) for entry in scored] == [3] * 9
    assert (last.choices, last.usage.completion_tokens) == ([], 9)


def test_a_second_question_reuses_the_document(server):
    document, before = "".join(f"Line {i}. " for i in range(200)), server.metrics()
    first, second = (
        server.client.completions.create(prompt=document + question, **GREEDY).usage
        for question in ("Who?", "When?")
    )
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens >= len(document) - 32
    server.wait_for(prefix_hits_total=before["prefix_hits_total"] + 1)
    for name, least in (("to_first_token", 2), ("between_tokens", 20)):
        count = f"time_{name}_seconds_count"
        assert server.metrics()[count] >= before[count] + least


def test_diffusion_settings_are_extra_fields():
    model = micro_model("diffusion-hybrid")
    settings = {"steps": 1, "unmasking": "random"}
    with running(model) as served:
        create = served.client.completions.create
        answer = create(model="m", prompt="abcde", seed=3, extra_body=settings)
        with pytest.raises(openai.BadRequestError, match="a block has 4 tokens"):
            create(model="m", prompt="abcde", extra_body={"steps": 5})
    assert answer.choices[0].text == model.generate("abcde", max_tokens=16, seed=3, **settings)
    assert answer.choices[0].text != model.generate("abcde", max_tokens=16, seed=3)


def test_harmless_fields_are_accepted(server):
    create, tool = (
        server.client.chat.completions.create,
        {"type": "function", "function": {"name": "f"}},
    )
    talk = [*HELLO, {"role": "assistant", "content": "No."}, *HELLO]
    expected = create(messages=talk, **GREEDY).choices[0].message.content
    talk[1] = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    fields = {
        "frequency_penalty": 0, "logit_bias": {}, "user": "u", "stop": "", "prompt": None,
        "tools": [tool], "tool_choice": "none", "reasoning_effort": "none", "cache_prompt": True,
        "chat_template_kwargs": {"enable_thinking": False}, "response_format": {"type": "text"},
    }  # fmt: skip
    assert create(messages=talk, **GREEDY, extra_body=fields).choices[0].message.content == expected
    empty, null = (server.client.completions.create(prompt=p, **GREEDY) for p in ("", None))
    assert null.choices == empty.choices


def test_the_clients_stream_helper_counts_each_token_once(server):
    options = {"n": 3, "logprobs": True, "seed": 0, "extra_body": {"ignore_eos": True}}
    with server.client.chat.completions.stream(
        model="m", messages=HELLO, max_tokens=5, **options
    ) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [(c.index, len(c.logprobs.content)) for c in choices] == [(0, 5), (1, 5), (2, 5)]


@pytest.mark.parametrize(
    "settings",
    [
        {"presence_penalty": -2, "frequency_penalty": -0.5},
        {"repetition_penalty": 0.2},
        {"logit_bias": {256: 100}, "min_tokens": 7},
        {"logit_bias": {97: 3}, "stop_token_ids": [97]},
    ],
)
def test_penalties_and_limits_act_as_in_generate(server, hybrid, settings):
    body = {"prompt": "abc", "seed": 1, "max_tokens": 30}
    text = server.http.post("/v1/completions", json=body | settings).json()["choices"][0]["text"]
    assert text == hybrid.generate(**body, **settings) != hybrid.generate(**body)


def test_only_requests_with_one_salt_share_a_prefix(server):
    def cached(**fields):
        answer = server.client.completions.create(
            prompt="secret " * 60, **GREEDY, extra_body=fields
        )
        return answer.usage.prompt_tokens_details.cached_tokens > 0

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_prompt": False}]
    assert [cached(**salt) for salt in salts * 2] == [False] * 4 + [True, True, True, False]


def test_tokenize_gives_the_prompts_ids_and_detokenize_undoes_it(server):
    text, post = "é<|endoftext|>", server.http.post
    found = post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (found["tokens"], found["count"]) == ([0xC3, 0xA9, 256], 3)
    assert (found["token_strs"][2], found["max_model_len"]) == ("<|endoftext|>", 100_000)
    assert post("/detokenize", json={"tokens": found["tokens"]}).json() == {"prompt": text}
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
    usage = post("/v1/chat/completions", json=chat | GREEDY).json()["usage"]
    assert post("/tokenize", json=chat).json()["count"] == usage["prompt_tokens"]


def test_only_listed_origins_may_call_from_a_browser(hybrid, server):
    def allowed(response):
        return response.headers.get("access-control-allow-origin")

    page, other = {"origin": "http://localhost:3000"}, {"origin": "http://localhost:3001"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    with running(hybrid, api_key="k", warm_up=lambda: None, origins=[page["origin"]]) as served:
        preflight = served.http.options("/v1/completions", headers=page | asking)
        assert (preflight.status_code, allowed(preflight)) == (200, page["origin"])
        assert allowed(served.http.get("/v1/models", headers=page)) == page["origin"]
        assert allowed(served.http.options("/v1/completions", headers=other | asking)) is None
    assert allowed(server.http.get("/v1/models", headers=page)) is None


def test_lm_evals_client_scores_as_the_model_does(server, hybrid, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    hybrid.tokenizer.save(tmp_path)
    client = LocalCompletionsAPI(
        model="m", base_url=f"{server.url}/v1/completions", tokenizer=str(tmp_path), batch_size=2
    )
    pairs = [("The sky is", " blue"), ("One and one make", " two.")]
    scores = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, ending), (score, _) in zip(pairs, scores, strict=True):
        ids = torch.tensor([list((context + ending).encode())])
        each = hybrid(ids)[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert score == pytest.approx(each[-len(ending) :].sum().item(), abs=1e-3)
