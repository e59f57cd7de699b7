"""Any tokenizer in the format of Hugging Face's `tokenizers`."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import tokenizers

from longreach.text.tokenizer import Tokenizer, utf8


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
        vocabulary = backend.get_vocab()
        self.size = max(vocabulary.values(), default=0) + 1
        self.longest_token = max(map(len, vocabulary), default=1)
        probe = backend.encode("a")
        added = takewhile(
            lambda pair: pair[1] is None, zip(probe.ids, probe.sequence_ids, strict=True)
        )
        self.prefix_ids = tuple(token for token, _ in added)

    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
        for text in texts:
            utf8(text)
        reader = self.backend if special else self.specials.plain
        return [e.ids for e in reader.encode_batch_fast(list(texts), add_special_tokens=False)]
