"""A chat's prompt, with its tools and their results; and what its reply may hold."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from longreach.serve import formats
from longreach.serve.formats import DESCRIBED, END_THINK, LLAMA, PHI, THINK, as_json
from longreach.serve.parsing import Expected
from longreach.serve.protocol import ApiError, ChatBody, Conversation, Json
from longreach.serve.tools import Grammars, Offer
from longreach.text import Chat, Tokenizer, TooManyTokens

# A small model copies its example, so that names a real tool. After a result it repeats its call,
# unless it has to begin with words. A larger one can go on from those to its next call.
_DESCRIPTION = """You can call these functions:
{tools}

Never guess what a function can tell you. Call it, by starting your reply with <tool_call>:
<tool_call>[{{"name": {name}, "arguments": {{{arguments}}}}}]</tool_call>"""
_AFTER_RESULTS = "Begin by telling me what this means for my request, in a sentence."


class Prompt(NamedTuple):
    """`last_marker` is the tag for thoughts that it ends with, if any."""

    ids: list[int]
    offer: Offer
    last_marker: str


class Chats:
    """`spelled` has the special tokens that the parser of a reply must see."""

    def __init__(
        self, tokenizer: Tokenizer, separate_reasoning: bool, takes_grammars: bool
    ) -> None:
        self._tokenizer, self._separate = tokenizer, separate_reasoning
        self.format, self.thinks = formats.call_format(tokenizer), formats.thinks(tokenizer)
        # A model that never learnt the format is held to it, once it has opened a call.
        self._guides_calls = takes_grammars and self.format is DESCRIBED
        self._grammars = Grammars(tokenizer, self.format)
        markers, names = {THINK, END_THINK, *self.format.markers}, tokenizer.specials.names
        self.spelled = [token for token, name in names.items() if name in markers]
        template = tokenizer.template
        self._native_calls = self.format is not DESCRIBED and bool(
            template and template.knows_tool_calls
        )
        # A special token spelled in a message stays text. So in the calls that are written here,
        # a secret of the same length stands for each marker until the template has run.
        self._secrets = {
            marker: secrets.token_hex(len(marker))[: len(marker)]
            for marker in (self.format.opening, self.format.closing)
            if tokenizer.spells_special(marker) and template and not self._native_calls
        }

    def notes(self) -> Iterator[str]:
        """What the person who starts the server should know."""
        if self.format is DESCRIBED:
            yield (
                "the model has no chat template that teaches a known format of tool calls, so a "
                "request's tools are described in the system message"
            )
        if self.thinks and not self._separate:
            yield "the model may think aloud; --separate-reasoning moves that to reasoning_content"

    def prompt(self, body: Conversation, limit: int) -> Prompt:
        """More than `limit` tokens raise `TooManyTokens`."""
        if len(body.messages) > limit:
            raise TooManyTokens(len(body.messages), limit)
        offer = Offer.of(body)
        chat = self._with_tools(Chat.of(body.messages, True, self._options(body)), offer.tools)
        rendering = self._tokenizer.render(chat, limit=limit)
        for marker, secret in self._secrets.items():
            rendering = rendering._replace(text=rendering.text.replace(secret, marker))
        [(ids, _)] = self._tokenizer.encode_rendered([rendering])
        if len(ids) > limit:
            raise TooManyTokens(len(ids), limit)
        ending = rendering.text[-64:].rstrip()
        return Prompt(ids, offer, next((m for m in (THINK, END_THINK) if ending.endswith(m)), ""))

    def expect(self, body: ChatBody, prompt: Prompt) -> tuple[Expected | None, Json]:
        """How to read the reply, unless it is all content; and the setting that constrains it."""
        offer, schema, form = prompt.offer, body.answer_schema, self.format
        constrained = offer.constrained or schema is not None
        separate = self._separate if body.separate_reasoning is None else body.separate_reasoning
        if not (separate or constrained or offer.schemas):
            return None, {}
        expected = Expected()
        if prompt.last_marker == THINK:
            expected = Expected("open")
        elif not prompt.last_marker and (self.thinks or not constrained):
            expected = Expected("optional")
        if offer.schemas:
            openings, bare = (form.opening, *form.variants), ("{", "[") * form.bare
            if constrained:  # Only what the grammar checks is a call.
                openings, bare = (form.opening,), () if form.opening else ("{",)
            expected = replace(
                expected,
                tools=offer.schemas,
                openings=tuple(filter(None, openings)),
                closing=form.closing,
                bare=bare,
                anywhere=schema is None,
                content=not offer.required,
                parallel=body.parallel_tool_calls and not offer.single,
            )
        if not (constrained or (offer.schemas and self._guides_calls)):
            return expected, {}
        if expected == Expected():
            return None, {"json_schema": schema}
        words_first = self._guides_calls and body.messages[-1].get("role") == "tool"
        written = expected if self.thinks else replace(expected, thoughts="none")
        return expected, {"grammar": self._grammars.write(written, offer, schema, words_first)}

    def _options(self, body: Conversation) -> Json:
        """What the template gets. Asking a model that cannot think not to do so is harmless."""
        template, variables = self._tokenizer.template, dict(body.chat_template_kwargs)
        if "tools" in variables:
            raise ApiError(400, "send tools in the field tools", "chat_template_kwargs")
        switched = template and template.reads("enable_thinking")
        if effort := body.reasoning_effort:
            graded = template and template.reads("reasoning_effort")
            if not (switched or graded or effort == "none"):
                message = "reasoning_effort: the model's chat template has no such setting"
                raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
            variables.setdefault("enable_thinking", effort != "none" if switched else None)
            variables.setdefault("reasoning_effort", effort if graded else None)
        if not (switched or self.thinks) and variables.get("enable_thinking") is False:
            del variables["enable_thinking"]
        return {
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
            "chat_template_kwargs": variables,
        }

    def _with_tools(self, chat: Chat, tools: Sequence[Json]) -> Chat:
        """Whatever the template cannot say of tools and calls is written into the messages."""
        messages, variables = chat.messages, chat.variables
        called = any("tool_calls" in message for message in messages)
        if called and self.format is LLAMA:
            messages = list(_one_call_a_turn(messages))
        if (called or tools) and self.format is DESCRIBED:
            messages = list(_results_from_the_user(messages))
        if called and not self._native_calls:
            messages = [self._with_written_calls(message) for message in messages]
        if tools and self.format in (DESCRIBED, PHI):
            absent = messages[0]["role"] != "system"
            system, *rest = [{"role": "system", "content": ""}] * absent + messages
            functions = [_shown(tool["function"]) for tool in tools]
            if self.format is PHI:
                system = system | {"tools": as_json(functions)}
            else:
                description = _description(functions)
                system = system | {"content": f"{system['content']}\n\n{description}".lstrip()}
            messages = [system, *rest]
        elif tools:
            variables = variables | {"tools": list(tools)}
        return replace(chat, messages=messages, variables=variables)

    def _with_written_calls(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        form, hidden = self.format, self._secrets
        form = replace(
            form,
            opening=hidden.get(form.opening, form.opening),
            closing=hidden.get(form.closing, form.closing),
        )
        calls = form.write([call.get("function", call) for call in message["tool_calls"]])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": f"{message['content']}\n{calls}".lstrip("\n")}


def _shown(function: Json) -> Json:
    return {key: value for key, value in function.items() if key != "strict"}


def _description(functions: Sequence[Json]) -> str:
    required = (functions[0].get("parameters") or {}).get("required")
    keys = required if isinstance(required, list) else []
    return _DESCRIPTION.format(
        tools="\n".join(map(as_json, functions)),
        name=as_json(functions[0]["name"]),
        arguments=", ".join(f"{as_json(key)}: ..." for key in keys),
    )


def _results_from_the_user(messages: Sequence[Json]) -> Iterator[Json]:
    names: dict[str, str] = {}
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = [
                f"{names.get(m.get('tool_call_id', ''), 'The call')} returned: {m['content']}"
                for m in run
            ]
            yield {"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])}
            continue
        for message in run:
            for call in message.get("tool_calls", ()):
                names[str(call.get("id"))] = call.get("function", call)["name"]
            yield message


def _one_call_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """Llama's template refuses parallel calls, so each gets a turn, followed by its result."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        elif waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting[:128]]
            answered = message.get("tool_call_id")
            yield waiting.pop(ids.index(answered) if answered in ids else 0)
        if "tool_calls" not in message:
            yield message
    yield from waiting
