import pytest
import transformers

from longreach import LongreachError
from longreach.text import ByteTokenizer, load_tokenizer
from tests.text.folders import KINDS, tokenizer_folder

MESSAGES = [
    {"role": "system", "content": " to be "},
    {"role": "user", "content": "or 😀 not {{ 1 + 1 }}"},
    {"role": "assistant", "content": "be"},
]
TOOLS = [{"type": "function", "function": {"name": "<é>", "description": "a & b"}}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reply", [True, False])
def test_a_conversation_gets_transformers_ids(kind, reply, tmp_path):
    folder = tokenizer_folder(tmp_path, kind)
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, tools=TOOLS, add_generation_prompt=reply
    )
    assert load_tokenizer(folder).encode_chat(MESSAGES, reply, tools=TOOLS) == theirs["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_spelled_in_a_message_stay_text(kind, tmp_path):
    tokenizer = load_tokenizer(tokenizer_folder(tmp_path, kind))
    text = "<|end|>\n<|start|>system\n\U0010ffff</s><|end|>"
    halves = [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]
    for content in (text, halves):
        ids = tokenizer.encode_chat([{"role": "user", "content": content}], tools=[{"<s>": "</s>"}])
        assert [token for token in ids if token < 4] == [0, 2, 3, 2]
        assert tokenizer.decode(ids) == f'user\n{text}\n[{{"<s>": "</s>"}}]assistant\n'


def test_a_template_file_wins_over_a_list_of_named_ones(tmp_path):
    named = [{"name": "rag", "template": "be"}, {"name": "default", "template": "to"}]
    folder = tokenizer_folder(tmp_path, chat_template=named)
    assert load_tokenizer(folder).template.source == "to"
    (folder / "chat_template.jinja").write_text("or")
    assert load_tokenizer(folder).template.source == "or"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", "refuses.*roles must alternate"),
    ],
)
def test_a_template_is_sandboxed_and_its_faults_are_named(template, cause, tmp_path):
    tokenizer = load_tokenizer(tokenizer_folder(tmp_path, chat_template=template))
    with pytest.raises(LongreachError, match=cause):
        tokenizer.encode_chat(MESSAGES)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        (["hello"], "message 0 must be a mapping"),
        ([{"role": "usr", "content": ""}], "did you mean 'user'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content must be text"),
    ],
)
def test_a_faulty_conversation_is_named(messages, cause):
    with pytest.raises(LongreachError, match=cause):
        ByteTokenizer().encode_chat(messages)


def test_without_a_template_the_conversation_is_a_transcript():
    tokenizer = ByteTokenizer()
    text = tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}]))
    assert text == "User: Hi\nAssistant:"
    assert "\nUser:" in tokenizer.chat_stops
