from hypothesis import given
from hypothesis import strategies as st

from longreach import Sampling
from longreach.engine import Engine
from longreach.text import ByteTokenizer, MessageText
from tests.models import micro_model

NETWORK = micro_model("mamba2").network


def transcribe(tokens, stride, **settings):
    """What a request reports if its passes give these tokens, `stride` at a time."""
    engine = Engine(NETWORK, ByteTokenizer(), max_batch=1, snapshots=0, memory=1 << 20)
    id_ = engine.submit([256], Sampling(**settings))
    request, count, pieces = engine._scheduler.waiting[id_], 0, []
    for start in range(0, len(tokens), stride):
        request.tokens.extend(tokens[start : start + stride])
        request.check_end(request.reported)
        event = request.event()
        count += len(event.token_ids)
        pieces.append(event.text)
        if event.finish:
            return count, pieces, event.finish


@given(
    st.text("ab€", min_size=20, max_size=30),
    st.lists(st.text("ab€", min_size=1, max_size=5), max_size=3),
    st.integers(1, 7),
)
def test_text_ends_before_the_first_stop_string_however_tokens_arrive(text, stops, stride):
    tokens = list(text.encode())
    count, pieces, finish = transcribe(tokens, stride, stop=stops, max_tokens=len(tokens))
    seen = next((text[:n] for n in range(31) if any(stop in text[:n] for stop in stops)), None)
    if seen is None:
        assert (count, "".join(pieces), finish) == (len(tokens), text, "length")
    else:
        cut = min(seen.index(stop) for stop in stops if stop in seen)
        assert (count, "".join(pieces), finish) == (len(seen.encode()), text[:cut], "stop")


def test_only_what_could_begin_a_stop_string_is_held_back():
    assert transcribe(list(b"xEyEN"), 1, stop="END", max_tokens=5)[1] == ["x", "", "Ey", "", "EN"]


def test_stop_strings_count_only_after_min_tokens():
    assert transcribe(list(b"a.b.c.d"), 3, stop=".", min_tokens=4) == (6, ["a.b", ".c"], "stop")


def test_a_stop_token_ends_a_block_and_is_left_out():
    tokens = [97, 98, 256, 99]
    assert transcribe(tokens, 4) == (2, ["ab"], "stop")
    assert transcribe(tokens, 4, stop_token_ids=[98]) == (1, ["a"], "stop")
    assert transcribe(tokens, 4, ignore_eos=True, max_tokens=4) == (4, ["abc"], "length")
    assert transcribe(tokens, 4, max_tokens=2) == (2, ["ab"], "length")


def test_a_stop_string_may_spell_a_special_token():
    tokens, free = [97, 256, 98, 256, 99], {"ignore_eos": True, "max_tokens": 5}
    assert transcribe(tokens, 5, stop="<|endoftext|>", **free) == (2, ["a"], "stop")
    count, pieces, finish = transcribe(tokens, 1, stop="<|endoftext|>c", **free)
    assert (count, "".join(pieces), finish) == (5, "ab", "stop")


def test_a_reply_loses_its_joining_space_even_if_that_was_held_back():
    message = MessageText(ByteTokenizer())
    pieces = [message.add(text, [token]) for text, token in (("", 32), (" a", 97), (" ", 32))]
    assert pieces == ["", "a", " "]
