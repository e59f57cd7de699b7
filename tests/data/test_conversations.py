"""From records of conversations to masked tokens, and to rows that keep them whole."""

import csv
import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

from longreach import LongreachError
from longreach.data import Reading, prepare, tokenizer_for
from longreach.data.packing import ShuffledRows, spaced_rows, split, whole
from longreach.text import ByteTokenizer, load_tokenizer
from tests.text.folders import tokenizer_folder
from tests.text.templates import TOOL_TALK, tagged, untagged

SYSTEM = {"role": "system", "content": "be"}
USER = {"role": "user", "content": "to be?\n\nor not"}
REPLY = {"role": "assistant", "content": "that is"}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"chat_template": untagged("headers"), "eos_token": "<|end|>"}
    return tokenizer_folder(tmp_path_factory.mktemp("tokenizer"), **settings)


def written(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        cells = [[v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *cells])
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def corpus_of(tmp_path, records, tokenizer=None, name="a.jsonl", **reading):
    source = written(tmp_path / name, records)
    return prepare(source, tmp_path / "c", tokenizer or ByteTokenizer(), Reading(**reading))


def assert_as_transformers(corpus, folder, messages, tools=None):
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools, chat_template=tagged("headers"), return_assistant_tokens_mask=True
    )
    for document in range(2):
        assert corpus.read(*corpus.span(document)).tolist() == expected["input_ids"]
        assert corpus.scored(*corpus.span(document)).tolist() == expected["assistant_masks"]


def scored_text(corpus):
    span = 0, corpus.manifest.tokens
    return corpus.tokenizer().decode(corpus.read(*span)[corpus.scored(*span)])


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": "row-0", "prompt": "to be?", "messages": [SYSTEM, USER, REPLY]}, None),
        (
            {
                "system": "be",
                "conversations": sharegpt(("human", USER["content"]), ("gpt", "that is")),
            },
            None,
        ),
        ({"system": "be", "prompt": USER["content"], "completion": "that is"}, None),
        ({"system": "be", "Instruction": "to be?", "input": "or not", "output": "that is"}, None),
        ({"system": "be", "instruction": USER["content"], "input": "", "output": "that is"}, None),
        ({"system": "be", "text": "?", "q": USER["content"], "a": "that is"}, "q,a"),
        ({"text": "?", "messages": [SYSTEM, USER, REPLY]}, "messages"),
        ({"rejected": [USER], "chosen": [SYSTEM, USER, REPLY]}, "chosen"),
        ({"prompt": [SYSTEM, USER], "completion": [REPLY]}, None),
    ],
)
def test_every_layout_gives_transformers_ids_and_mask(tmp_path, folder, name, record, field):
    corpus = corpus_of(tmp_path, [record] * 2, load_tokenizer(folder), name, field=field)
    assert_as_transformers(corpus, folder, [SYSTEM, USER, REPLY])


def test_a_line_may_be_a_bare_list_of_messages(tmp_path, folder):
    corpus = corpus_of(tmp_path, [[USER, REPLY]] * 2, load_tokenizer(folder))
    assert_as_transformers(corpus, folder, [USER, REPLY])


def test_tool_calls_are_scored_in_openais_and_sharegpts_spelling(tmp_path, folder):
    call = TOOL_TALK[1]["tool_calls"][0]["function"]
    messages = [USER, {**REPLY, "content": "", "tool_calls": [{"function": call}]}]
    messages += [{"role": "tool", "content": "blue"}, REPLY]
    turns = [("human", USER["content"]), ("function_call", json.dumps(call))]
    turns += [("observation", "blue"), ("gpt", "that is")]
    records = [{"messages": messages, "tools": TOOLS}]
    records.append({"conversations": sharegpt(*turns), "tools": json.dumps(TOOLS)})
    corpus = corpus_of(tmp_path, records, load_tokenizer(folder))
    assert_as_transformers(corpus, folder, messages, TOOLS)
    assert "look" in scored_text(corpus) and "blue" not in scored_text(corpus)


def test_replies_that_are_empty_weightless_or_in_a_prompt_are_not_scored(tmp_path, folder, caplog):
    other = REPLY | {"content": "no"}
    records = [
        {"messages": [USER, other | {"weight": 0}, USER, REPLY]},
        {"prompt": [USER, other, USER], "completion": [REPLY]},
        {"prompt": "a", "completion": ""},
        {"messages": [USER]},
    ]
    assert scored_text(corpus_of(tmp_path, records, load_tokenizer(folder))) == "that is" * 2
    assert "skipped 2 conversations that have no reply" in caplog.text


@pytest.mark.parametrize(
    ("loss_on", "text"),
    [(None, " that is\n"), ("all", "ser: to be?\n\nor not\nAssistant: that is\n")],
)
def test_a_transcript_ends_with_a_scored_end_of_text(tmp_path, loss_on, text):
    corpus = corpus_of(tmp_path, [{"messages": [USER, REPLY]}], loss_on=loss_on)
    last = corpus.manifest.tokens - 1, corpus.manifest.tokens
    assert scored_text(corpus) == text
    assert corpus.read(*last) == [256] and corpus.scored(*last)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [USER | {"role": "narrator"}]}, "line 2: message 0: unknown role 'narrator'"),
        ({"messages": [USER, {"role": "assistant", "text": "a"}]}, "line 2, .*message 1 needs"),
        ({"messages": None}, "line 2, field 'messages': expected a list of messages, found null"),
        ({"messages": []}, "line 2: a conversation is a list of at least one message"),
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, "line 2: a message's weight"),
        ({"messages": [USER, REPLY], "tools": [{"a": 1}]}, "line 2: a tool needs a function"),
        ({"messages": [SYSTEM, USER], "system": "other"}, "line 2, field 'system': .* another"),
        ({"prompt": "a", "completion": None}, "line 2, field 'completion': expected text"),
        ({"prompt": "a", "completion": "\ud83d"}, "line 2, .*surrogate"),
        ({"prompt": "a b"}, "line 1 is a conversation, and .*line 2 is text"),
    ],
)
def test_a_bad_conversation_is_named_with_its_line(tmp_path, record, message):
    with pytest.raises(LongreachError, match=message):
        corpus_of(tmp_path, [{"messages": [USER, REPLY]}, record])


def test_fields_that_are_passed_over_get_a_notice(tmp_path, caplog):
    record = {"instruction": "a", "inptu": "b c", "output": "d"}
    corpus_of(tmp_path, [record] * 2)
    assert caplog.text.count("reading 'instruction', 'output', and not 'inptu'") == 1
    prepare(
        written(tmp_path / "b.jsonl", [record | {"text": "e"}]), tmp_path / "b", ByteTokenizer()
    )
    assert "--field instruction,output reads conversations" in caplog.text


def test_an_empty_column_of_prompts_gets_one_notice(tmp_path, caplog):
    (table := tmp_path / "a.csv").write_text("prompt,completion\na,b\n,c\n,d\n")
    assert prepare(table, tmp_path / "a", ByteTokenizer()).manifest.documents == 3
    assert caplog.messages == [f"{table}, line 3: 'prompt' gives an empty prompt, first here"]


def test_rows_hold_each_conversation_once_and_whole_unless_it_is_longer_than_a_row(tmp_path):
    draw = random.Random(0)
    sizes = [(draw.randint(1, 20), draw.randint(1, 60)) for _ in range(200)] + [(1, 300), (300, 1)]
    corpus = corpus_of(tmp_path, [{"prompt": "q" * q, "completion": "a" * a} for q, a in sizes])
    part, (last, _) = whole(corpus), corpus.span(200)
    rows, packed = ShuffledRows(part, 256, seed=0), part.packed(256)
    assert (packed.cut, packed.dropped, packed.longest) == (2, 1, 321)
    expected = Counter([*map(corpus.span, range(200)), (last, last + 256)])
    epochs = [[rows(e * rows.per_epoch + n) for n in range(rows.per_epoch)] for e in range(2)]
    assert epochs[0] != epochs[1]
    for epoch in (*epochs, spaced_rows(part, 256, 10**6)):
        assert Counter(span for row in epoch for span in row) == expected
        assert max(sum(end - start for start, end in row) for row in epoch) == 256
    assert packed.tokens > 0.97 * 256 * len(packed)
    assert {*split(corpus, 0.3).held_out.spans} < {*map(corpus.span, range(202))}


def test_prepare_shows_the_first_examples_without_writing_or_reading_on(cli, tmp_path, folder):
    source = written(tmp_path / "a.jsonl", [{"prompt": "to\x1b", "completion": "be"}, {"bad": 1}])
    shown = cli("prepare", source, "--tokenizer", folder, "--show", 1)
    assert "to\\x1b<|end|>\n<|start|>assistant:\n⟦be<|end|>⟧" in shown.out
    assert list(tmp_path.iterdir()) == [source]
    assert "give --out" in cli("prepare", source).err


def test_a_tokenizer_that_is_given_an_end_of_text_keeps_its_template_and_settings(tmp_path):
    folder = tokenizer_folder(tmp_path / "t", generation={"top_k": 5, "eos_token_id": 9})
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": None}))
    backend = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(backend.replace("</s>", "<unused>"))
    original = load_tokenizer(folder)
    assert original.eos_id is None

    corpus = corpus_of(tmp_path, [{"messages": [USER, REPLY]}], tokenizer_for(str(folder), ""))
    assert corpus.read(*corpus.span(0)).tolist() == original.encode_chat([USER, REPLY], False)
    saved = corpus.tokenizer()
    assert (saved.bos_id, saved.eos_id, saved.defaults) == (0, original.size, {"top_k": 5})
    assert saved.stop_ids == {9, original.size}
