"""A chat's prompt, with its tools and their results; and what its reply may hold."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from longreach.serve.parsing import END_THINK, THINK, Expected
from longreach.serve.protocol import ApiError, ChatBody, Json, MessagesBody
from longreach.serve.tools import GrammarWriter, Offer
from longreach.text import Chat, Tokenizer, TooManyTokens
from longreach.text.chat import OPENING_TOKENS
from longreach.text.tools import DESCRIBED, ToolWriter

_SHORTEST_SHARED_TURN = 256


class ChatPrompt(NamedTuple):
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
        self._tools = ToolWriter(tokenizer)
        self.format = self._tools.format
        self.thinks = bool(tokenizer.template and THINK[1:] in tokenizer.template.source)
        # A model that never learnt the format is held to it, once it has opened a call.
        self._guides_calls = takes_grammars and self.format is DESCRIBED
        self._grammars = GrammarWriter(tokenizer, self.format)
        markers, names = {THINK, END_THINK, *self.format.markers}, tokenizer.specials.names
        self.spelled = [token for token, name in names.items() if name in markers]

    def notes(self) -> Iterator[str]:
        """What the person who starts the server should know."""
        if self.format is DESCRIBED:
            yield (
                "the model has no chat template that teaches a known format of tool calls, so a "
                "request's tools are described in the system message"
            )
        if self.thinks and not self._separate:
            yield "the model may think aloud; --separate-reasoning moves that to reasoning_content"

    def prompt(self, body: MessagesBody, limit: int) -> ChatPrompt:
        """More than `limit` tokens raise `TooManyTokens`."""
        if len(body.messages) > limit:
            raise TooManyTokens(len(body.messages), limit)
        offer = Offer.of(body)
        options = self._options(body) | {"tools": offer.tools or None}
        chat = self._tools.written(Chat.of(body.messages, True, options))
        rendering = self._tools.revealed(self._tokenizer.render(chat, limit=limit))
        [(ids, _)] = self._tokenizer.encode_rendered([rendering])
        if len(ids) > limit:
            raise TooManyTokens(len(ids), limit)
        ending = rendering.text[-64:].rstrip()
        return ChatPrompt(ids, offer, next(filter(ending.endswith, (THINK, END_THINK)), ""))

    def boundaries(self, prompt: ChatPrompt) -> tuple[int, ...]:
        """Other conversations share the first turn, and a new question all but the last."""
        ends = [at for at, token in enumerate(prompt.ids, 1) if token in self._tokenizer.stop_ids]
        shared = ends[:1] + ends[-2:-1]
        if prompt.last_marker:
            shared.append(len(prompt.ids) - OPENING_TOKENS)
        return tuple(at for at in shared if at >= _SHORTEST_SHARED_TURN)

    def expect(self, body: ChatBody, prompt: ChatPrompt) -> tuple[Expected | None, Json]:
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

    def _options(self, body: MessagesBody) -> Json:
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
