"""Special tokens in text: finding their spellings, and reading some or all of them as text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from uuid import uuid4

import tokenizers

from longreach.text.template import Rendering, Span

# Holds a special token's place in plain text. No other text can contain it.
_GAP = f"<{uuid4()}>"


class SpecialTokens:
    """`names` spells them by id, and `pattern` finds the longest spelling at a place."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = {i: t for i, t in backend.get_added_tokens_decoder().items() if t.special}
        self.names: dict[int, str] = {i: token.content for i, token in added.items()}
        self.ids = {name: token for token, name in self.names.items()}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._openings = re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)

    @cached_property
    def plain(self) -> tokenizers.Tokenizer:
        """A copy that reads every spelling as text; a switch would race in threads."""
        plain = deepcopy(self._backend)
        plain.encode_special_tokens = True
        plain.add_tokens([tokenizers.AddedToken(_GAP, normalized=False)])
        return plain

    def marked(self, text: str, mark: str) -> str:
        """`text` with `mark` after the first character of every spelling, overlapping ones too."""
        if not self.pattern.search(text):
            return text
        return self._openings.sub(lambda opening: opening[0] + mark, text)

    def encode_quoting(self, renderings: Sequence[Rendering]) -> list[tuple[list[int], list[Span]]]:
        """Each text's ids and their places, with only the template's own special tokens."""
        texts = [rendering.text for rendering in renderings]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        encoded = []
        for rendering, encoding in zip(renderings, encodings, strict=True):
            ids, spans = encoding.ids, encoding.offsets
            found = [(token, spans[at]) for at, token in enumerate(ids) if token in self.names]
            own = [(token, span) for token, span in found if self._is_own(token, span, rendering)]
            encoded.append((ids, spans) if own == found else self._around(rendering.text, own))
        return encoded

    def _is_own(self, token: int, span: Span, rendering: Rendering) -> bool:
        """A normaliser can make a special token of other text, which no template would write."""
        start, end = span
        quoted = bisect_right(rendering.quoted, start) < bisect_right(rendering.quoted, end)
        return not quoted and self.names[token] in rendering.text[start:end]

    def _around(self, text: str, own: list[tuple[int, Span]]) -> tuple[list[int], list[Span]]:
        """One call for all the text between tokens, since a text's start is split differently."""
        edges = [0, *(edge for _, span in own for edge in span), len(text)]
        between = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        # A batch of one, because only the batch calls let other threads run meanwhile.
        [encoding] = self.plain.encode_batch([_GAP.join(between)], add_special_tokens=False)
        gap, waiting, shift = self.plain.token_to_id(_GAP), iter(own), 0
        ids, spans = [], []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            span = start + shift, end + shift
            if token == gap:
                token, span = next(waiting)
                shift = span[1] - end
            ids.append(token)
            spans.append(span)
        return ids, spans
