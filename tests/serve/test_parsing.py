import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longreach.serve.chats import Chats
from longreach.serve.parsing import Expected, MessageParser
from longreach.serve.protocol import ChatBody
from tests.serve.families import CALLS, FAMILIES, TOOLS, tokenizer_of

SCHEMA = {
    "properties": {
        "code": {"type": "string"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"$ref": "#/$defs/size"},
    },
    "$defs": {"size": {"enum": ["1", "2"]}},
}
EXPECTED = Expected("optional", {"f": SCHEMA}, ("<tool_call>",), "</tool_call>", ("{", "["))
F = '{"name": "f", "arguments": {}}'


def read(pieces, expected=EXPECTED):
    """The thoughts, content and calls that the deltas add up to."""
    parser, thoughts, content, calls = MessageParser(expected), "", "", []
    for count, piece in enumerate(pieces, 1):
        parser.feed(piece, last=count == len(pieces))
        delta = parser.take()
        thoughts += delta.get("reasoning_content", "")
        content += delta.get("content", "")
        for call in delta.get("tool_calls", []):
            if "id" in call:
                calls.append([call["function"]["name"], ""])
            calls[call["index"]][1] += call["function"]["arguments"]
    return thoughts, content, calls


def read_both_ways(text, expected=EXPECTED):
    thoughts, content, calls = whole = read([text], expected)
    assert read([*text, ""], expected) == whole
    return thoughts, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_calls_are_read_whole_or_letter_by_letter(name):
    chats, reply = Chats(tokenizer_of(name), False, False), FAMILIES[name].reply
    body = ChatBody(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS)
    expected, constraint = chats.expect(body, chats.prompt(body, 4096))
    assert not constraint
    assert read_both_ways(reply, expected) == ("hm" if "</think>" in reply else "", "", CALLS)


def xml(**values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (xml(code="  7\n\n", size=1, other=7), {"code": "  7\n\n", "size": "1", "other": 7}),
        (xml(code="</tool_call>", note="None"), {"code": "</tool_call>", "note": None}),
        (
            xml(note="007", a="True", b='{"c": [null]}'),
            {"note": "007", "a": True, "b": {"c": [None]}},
        ),
        (xml(note="7", code="", a="a b"), {"note": "7", "code": "", "a": "a b"}),
        ("[f(from='a=1)\ntrue', to={\"b\": false})]", {"from": "a=1)\ntrue", "to": {"b": False}}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"type": "function", "name": "f", "parameters": {"a": "\\\\"}}', {"a": "\\"}),
        (
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}, "id": 1}',
            {"a": "</tool_call>"},
        ),
        ('<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>\n', {"a": 1}),
        ('<tool_call>{"name": "f"}</tool_call>', {}),
    ],
)
def test_arguments_keep_their_types_and_text(text, arguments):
    assert read_both_ways(text) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool_ \n",
        'See <tool_call>{"name": "g", "arguments": {}}</tool_call>.',
        'So\n<tool_call>{"name": "f", "argu',
        '{"name": "f", "age": 3}',
        "[1] f(x) is <think>a</think>",
        "[f(x)]",
        "[f(a=b'x')] <tool_call> <tool_call>",
    ],
)
def test_what_is_no_call_stays_content(text):
    assert read_both_ways(text) == ("", text, [])


def test_content_may_surround_calls_and_thoughts_hold_none():
    call = f"<tool_call>{F}</tool_call>"
    text = f"<think> {call} </think>\nFirst.\n\n{call}\nThen."
    assert read_both_ways(text) == (call, "First.\nThen.", [("f", {})])
    assert read_both_ways("unfinished </thi", Expected("open")) == ("unfinished </thi", "", [])


def test_a_forced_reply_that_is_cut_short_has_no_content():
    forced = replace(EXPECTED, content=False)
    assert read_both_ways(f'<tool_call>[{F}, {{"na', forced) == ("", "", [("f", {})])


def test_arguments_are_handed_out_before_they_end():
    for begun in ('{"name": "f", "arguments": {"code": "ab', xml(code="ab").split("\n</p")[0]):
        parser = MessageParser(EXPECTED)
        parser.feed(begun, last=False)
        [call] = parser.take()["tool_calls"]
        assert call["function"] == {"name": "f", "arguments": '{"code": "ab'}


_PIECES = [
    *"{}[]()\"'\\<>,;= \na", "<tool_call>", "</tool_call>", "<think>", "</think>", F, F[:-3], "f(",
    "<function=f>", "</function>", "<parameter=code>", "<parameter=note>", "\n</parameter>",
]  # fmt: skip


@settings(max_examples=300)
@given(st.lists(st.sampled_from(_PIECES), max_size=12).map("".join))
def test_any_text_reads_alike_however_it_is_cut(text):
    thoughts, content, calls = whole = read([text])
    assert read([*text, ""]) == whole
    if not calls and "<think>" not in text:
        assert (thoughts, content) == ("", text)
