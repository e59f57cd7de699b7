import pytest

from longreach import Sampling
from tests.engine.oracle import (
    assert_everything_came_back,
    prompt,
    run,
    run_together,
    running_ahead,
)
from tests.models import micro_model

GREEDY = Sampling(max_tokens=5, temperature=0, ignore_eos=True)
DOCUMENT = prompt(600)


def ask(model, engine, ids, **keywords):
    """How many tokens the request had to prefill. Its output must be that of a fresh engine."""
    before = engine.statistics().prefilled_tokens
    got = run(engine, ids, GREEDY, **keywords)
    assert got.token_ids == model.complete([ids], GREEDY)[0].token_ids
    prefilled = engine.statistics().prefilled_tokens - before
    assert 0 <= len(ids) - got.cached_tokens - prefilled <= model.spec.block_size
    return prefilled


@pytest.mark.parametrize("name", ["sambay", "diffusion-hybrid"])
def test_a_second_question_on_a_marked_document_prefills_only_the_question(name):
    model = micro_model(name)
    engine = model.engine(max_context=1024)
    ask(model, engine, DOCUMENT + prompt(20, 1), boundaries=[600])
    assert ask(model, engine, DOCUMENT + prompt(13, 2)) == 12
    assert ask(model, engine, DOCUMENT + prompt(13, 2)) == 0


def test_without_a_mark_little_of_the_document_is_repeated():
    model = micro_model("mamba2")
    engine = model.engine()
    ask(model, engine, DOCUMENT + prompt(20, 1))
    assert ask(model, engine, DOCUMENT + prompt(13, 2)) <= 13 + 32


def test_a_question_of_a_hundred_tokens_on_a_document_of_a_thousand_repeats_little():
    model, document = micro_model("mamba2"), prompt(1000)
    engine = model.engine(chunk_tokens=4096)
    ask(model, engine, document + prompt(100, 1))
    assert ask(model, engine, document + prompt(13, 2)) == 128 - 100 + 13


def test_a_long_prompt_does_not_evict_the_snapshots_of_others():
    engine = micro_model("mamba2").engine(chunk_tokens=8, snapshots=16)
    run(engine, prompt(8, 1), GREEDY)
    run(engine, DOCUMENT[:200], GREEDY)
    assert run(engine, prompt(8, 1), GREEDY).cached_tokens == 7
    assert run(engine, DOCUMENT[:100], GREEDY).cached_tokens == 96


def test_the_place_where_two_prompts_part_serves_the_third():
    model = micro_model("mamba2")
    engine = model.engine()
    costs = [ask(model, engine, DOCUMENT[:100] + prompt(50, seed)) for seed in (1, 2, 3)]
    assert costs == [149, 149, 49]


def test_keys_and_values_alone_are_reused_up_to_any_token():
    model = micro_model("transformer")
    engine = model.engine(max_context=256)
    ask(model, engine, DOCUMENT[:150])
    assert ask(model, engine, DOCUMENT[:77] + prompt(10, 1)) == 9


@pytest.mark.parametrize("ahead", [False, True])
def test_the_next_turn_continues_from_the_reply(ahead):
    model = micro_model("samba")
    engine = running_ahead(model.engine(), ahead)
    reply = run(engine, prompt(30), GREEDY).token_ids
    assert ask(model, engine, prompt(30) + reply + prompt(7, 1)) == 7


def test_questions_that_arrive_together_share_one_prefill():
    model = micro_model("sambay")
    engine = model.engine(max_context=512, chunk_tokens=128)
    for seed in (1, 2, 3):
        engine.submit(DOCUMENT[:300] + prompt(10, seed), GREEDY)
    list(engine.drain())
    assert engine.statistics().prefilled_tokens == 300 + 3 * 9
    assert_everything_came_back(engine)


def test_the_least_recently_used_snapshot_goes_first():
    engine = micro_model("mamba2").engine(snapshots=2)
    once = GREEDY.replace(max_tokens=0)
    cached = [run(engine, prompt(9, seed), once).cached_tokens for seed in (0, 1, 0, 2, 0, 1)]
    assert cached == [0, 0, 8, 0, 8, 0]


def reuse_in_turns(engine, chats, length, rounds=3):
    """The share of each round's prompts that was cached. Replies never return as they were made."""
    histories, shares = [prompt(length, seed) for seed in range(chats)], []
    for turn in range(rounds):
        cached = 0
        for ids in histories:
            ids += prompt(2, turn)
            asked = [*ids, 1, 2], GREEDY.replace(max_tokens=1)
            cached += run(engine, *asked, boundaries=[len(ids)]).cached_tokens
        shares.append(cached / sum(map(len, histories)))
    assert_everything_came_back(engine)
    return shares


def without_arithmetic(engine):
    """Where only the bookkeeping matters. Decoding then reads pages that nothing has written."""
    for *_, tensor in engine.cache.named_tensors():
        tensor.zero_()

    def prefill(sequences, chunks, wanted):
        for sequence, chunk in zip(sequences, chunks, strict=True):
            sequence.length += len(chunk)

    engine._runner.prefill = prefill
    return engine


@pytest.mark.slow
def test_200_conversations_of_2000_tokens_that_take_turns_reuse_their_prompts():
    assert reuse_in_turns(micro_model("sambay").engine(), 200, 2000, rounds=2)[1] > 0.99


@pytest.mark.parametrize(("name", "chats"), [("mamba2", 18), ("mamba2", 40), ("transformer", 40)])
def test_reuse_falls_gradually_when_more_conversations_take_turns_than_fit(name, chats):
    model = micro_model(name)
    memory = 22 * (model.spec.slot_bytes(4) + 64 * model.spec.token_bytes(4))
    engine = without_arithmetic(model.engine(memory=memory, max_batch=1))
    assert reuse_in_turns(engine, chats, 50)[-1] > 0.8 * min(1, 20 / chats)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_idle_states_wait_in_host_memory(device):
    model = micro_model("samba").to(device)
    slot, page = model.spec.slot_bytes(4), 64 * model.spec.token_bytes(4)
    engine = model.engine(memory=4 * slot + 40 * page, host_memory=64 * slot, max_batch=1)
    chats = [prompt(9, seed) for seed in range(engine.budget.snapshots + 2)]
    for ids in chats:
        run(engine, ids, GREEDY.replace(max_tokens=0))
    assert engine.statistics().snapshots_on_host == 2
    assert ask(model, engine, chats[0] + prompt(3)) == 3
    assert_everything_came_back(engine)


@pytest.mark.parametrize("name", ["mamba2", "transformer"])
def test_only_requests_with_one_salt_share_prefixes_or_wait_for_each_other(name):
    engine, salts = micro_model(name).engine(max_context=64), [None, "a", "b", "None", "a", None]
    asked = [(prompt(20), GREEDY.replace(max_tokens=1, cache_salt=salt)) for salt in salts]
    assert [one.cached_tokens for one in run_together(engine, asked)] == [0, 0, 0, 0, 19, 19]
    assert run(engine, prompt(20), GREEDY.replace(cache_salt="c")).cached_tokens == 0


def test_snapshots_give_up_their_pages_to_a_request_of_the_longest_context():
    model = micro_model("transformer")
    engine = model.engine(memory=6 * 64 * model.spec.token_bytes(4))
    ask(model, engine, DOCUMENT[:200])
    ask(model, engine, DOCUMENT[:10] + prompt(engine.max_context - 15, 1))
    assert_everything_came_back(engine)
