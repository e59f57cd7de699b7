"""Any tokenizer in the format of Hugging Face's `tokenizers`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any
from uuid import uuid4

import tokenizers

from longreach.text.chat import ChatTemplate
from longreach.text.tokenizer import Tokenizer, utf8

# Holds a special token's place in plain text. No other text can contain it.
_GAP = f"<{uuid4()}>"


class SubwordTokenizer(Tokenizer):
    def __init__(
        self, backend: tokenizers.Tokenizer, eos_id: int | None, named: Mapping[str, str] = {}
    ) -> None:
        super().__init__(eos_id)
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.named = backend, dict(named)
        if eos_id is not None and (spelling := backend.id_to_token(eos_id)):
            self.named["eos_token"] = spelling
        if "bos_token" in named:
            self.bos_id = backend.token_to_id(named["bos_token"])
        self.size = max(backend.get_vocab().values(), default=0) + 1
        probe = backend.encode("a")
        added = takewhile(
            lambda pair: pair[1] is None, zip(probe.ids, probe.sequence_ids, strict=True)
        )
        self.prefix_ids = tuple(token for token, _ in added)
        self._special_ids = {i for i, t in backend.get_added_tokens_decoder().items() if t.special}

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A copy that reads special tokens' spellings as text; a switch would race in threads."""
        plain = deepcopy(self.backend)
        plain.encode_special_tokens = True
        plain.add_tokens([tokenizers.AddedToken(_GAP, normalized=False)])
        return plain

    def __getstate__(self) -> dict[str, Any]:
        # A copy of `_plain` would forget its switch.
        return {name: value for name, value in vars(self).items() if name != "_plain"}

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        for text in texts:
            utf8(text)
        return [e.ids for e in self._plain.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(i) for i in ids if 0 <= i < self.size])

    def _encode_marked_up(self, text: str) -> list[int]:
        return self._read_marked_up(text).ids

    def _read_marked_up(self, text: str) -> tokenizers.Encoding:
        """A batch of one, because only the batch calls let other threads run meanwhile."""
        utf8(text)
        return self.backend.encode_batch([text], add_special_tokens=False)[0]

    def _specials(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The id, start and end of each special token spelled in `text`."""
        encoding = self._read_marked_up(text)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._special_ids:
                yield token, start, end

    def _encode_templated(
        self, template: ChatTemplate, variables: dict[str, Any], reply: bool
    ) -> list[int]:
        """Only the template may write special tokens.

        Each spelling in the messages gets a mark inside it, which shows after rendering which
        spellings are the template's own. With none to mark, the ids are transformers'.
        """
        taken = set(template.source)
        _map_strings(variables, taken.update)
        mark = next(chr(code) for code in range(0x10FFFF, 0, -1) if chr(code) not in taken)

        def marked(text: str) -> str:
            for _, start, end in reversed(list(self._specials(text))):
                inside = end - len(text[start:end].lstrip()) + 1
                text = text[:inside] + mark + text[inside:]
            return text

        pieces = template.render(self.named | _map_strings(variables, marked), reply).split(mark)
        text = "".join(pieces)
        if len(pieces) == 1:
            return self._encode_marked_up(text)
        marks = set(accumulate(map(len, pieces[:-1])))
        own = [
            (token, start, end)
            for token, start, end in self._specials(text)
            if marks.isdisjoint(range(start + 1, end + 1))
        ]
        # One call for all the text between them, because a text's start is tokenised differently.
        bounds = [0, *(edge for _, *span in own for edge in span), len(text)]
        between = (text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
        tokens, gap = (token for token, _, _ in own), self._plain.token_to_id(_GAP)
        return [next(tokens) if i == gap else i for i in self.encode(_GAP.join(between))]


def _map_strings(data: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in data.items()}
    if isinstance(data, list | tuple):
        return [_map_strings(item, change) for item in data]
    return data
