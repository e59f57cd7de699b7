"""What a conversion learns from: text that the teacher writes, the user's own, and planted recall.

A student learns to retrieve only if its text rewards that, which little natural text does. So some
rows get made-up facts, and passages of their own, twice at random distances.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

import numpy as np
import torch

from longreach.api import Model
from longreach.data.corpus import CorpusWriter
from longreach.data.packing import Part
from longreach.data.stored import new_folder
from longreach.engine import Sampling
from longreach.evals.tasks import words
from longreach.objectives import Batch
from longreach.text import Tokenizer
from longreach.text.tokenizer import shared_length

# A small teacher that writes on beyond this mostly repeats itself.
_LONGEST_DOCUMENT = 512
_WRITERS = {"cuda": 1024, "cpu": 64}
_FACTS = (
    " The {} {} is {}.",
    " {} {}: {}\n",
    " Their {} {} was {},",
    ' "{}_{}": "{}",',
    "\n{}.{} = {}\n",
    " For the {} {}, use {}.",
)
_TOKENS_PER_REPEAT, _PASSAGE_TOKENS = 96, 24
_WORD_TOKENS = 50_000


def write_text(
    teacher: Model, folder: Path, tokens: int, length: int, sampling: Sampling,
    progress: Callable[[int], None],
) -> None:  # fmt: skip
    """A corpus of at least `tokens`, in documents of at most `length`."""
    tokenizer, rng = teacher.tokenizer, Random(f"written/{sampling.seed}")
    size, batch = min(length, _LONGEST_DOCUMENT), _WRITERS[teacher.device.type]
    openings = _openings(tokenizer, -(-tokens // size), rng)
    with new_folder(folder) as partial:
        writer = CorpusWriter(partial, tokenizer)
        for first in range(0, len(openings), batch):
            prompts = openings[first : first + batch]
            each = [
                sampling.replace(max_tokens=max(size - len(ids), 1), seed=rng.getrandbits(63))
                for ids in prompts
            ]
            completions = teacher.complete(prompts, each, max_batch=batch, snapshots=0)
            for prompt, completion in zip(prompts, completions, strict=True):
                ids = np.array([*prompt, *completion.token_ids])
                writer.add(ids, len(completion.text.encode()), last=True)
            writer.flush()
            progress(writer.tokens)
        writer.finish("the teacher's own text")
    teacher.release_engine()


def _openings(tokenizer: Tokenizer, count: int, rng: Random) -> list[list[int]]:
    """Under a chat template, every other one opens a user's turn. The rest are a random token, from
    which even a chat model writes on as in a document."""
    ordinary = sorted(set(range(tokenizer.size)) - tokenizer.specials.names.keys())
    openings = [[*tokenizer.prefix_ids, rng.choice(ordinary)] for _ in range(count)]
    if tokenizer.template:
        one, other = (tokenizer.encode_chat([{"role": "user", "content": c}]) for c in "A1")
        openings[::2] = [one[: max(shared_length(one, other), 1)]] * len(openings[::2])
    return openings


class Rows:
    """Row n depends on n and the seed. It is one sequence, however many documents it holds."""

    def __init__(
        self, parts: Sequence[Part], shares: Sequence[float], tokenizer: Tokenizer, recall: float,
        seed: int,
    ) -> None:  # fmt: skip
        self._parts, self._shares, self._tokenizer = parts, shares, tokenizer
        self._recall, self._seed = recall, seed
        rng = Random(f"words/{seed}")
        text = " ".join(tokenizer.decode(_read(p, 0, min(p.tokens, _WORD_TOKENS))) for p in parts)
        # The report's passkeys must test wording that was never planted.
        found = {w for w in re.findall(r"\b[a-z]{4,9}\b", text) if not re.search("pass|key", w)}
        self._words = sorted(found) + [words.name(rng).split()[0].lower() for _ in range(64)]

    def batch(self, length: int, rows: range) -> Batch:
        rngs = [Random(f"row/{self._seed}/{row}") for row in rows]
        documents = [
            self._planted(rng, length)[0]
            if rng.random() < self._recall
            else self._plain(rng, length)
            for rng in rngs
        ]
        return Batch(torch.tensor(documents).unbind(), [rng.getrandbits(63) for rng in rngs])

    def recalling(self, count: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows that all have repeats, and for each token whether it is part of one."""
        rows = [self._planted(Random(f"recall/{self._seed}/{n}"), length) for n in range(count)]
        return torch.tensor([ids for ids, _ in rows]), torch.tensor([again for _, again in rows])

    def _plain(self, rng: Random, length: int) -> list[int]:
        """From a random place, or from the start of its document if that is within a row."""
        [part] = rng.choices(self._parts, self._shares)
        offset, corpus = rng.randrange(part.tokens), part.corpus
        place, _ = next(part.pieces(offset, 1))
        into = place - corpus.span(corpus.document_at(place))[0]
        ids = _read(part, offset - into if into <= min(offset, length) else offset, length)
        prefix = list(self._tokenizer.prefix_ids)
        return ids if ids[: len(prefix)] == prefix else (prefix + ids)[:length]

    def _planted(self, rng: Random, length: int) -> tuple[list[int], list[bool]]:
        text = self._plain(rng, length)
        spans = []
        for index in range(-(-length // _TOKENS_PER_REPEAT)):
            start = rng.randrange(length)
            passage = text[start : start + _PASSAGE_TOKENS]
            spans.append(passage if index % 3 == 2 else self._tokenizer.encode(self._fact(rng)))
        room = max(length - 2 * sum(map(len, spans)), 2)
        places = sorted((rng.randrange(1, room), n) for n in range(len(spans)) for _ in range(2))
        ids, again, seen, done = list[int](), list[bool](), set[int](), 0
        for place, n in places:
            ids += text[done:place] + spans[n]
            again += [False] * (place - done) + [n in seen] * len(spans[n])
            seen.add(n)
            done = place
        return (ids + text[done:])[:length], (again + [False] * length)[:length]

    def _fact(self, rng: Random) -> str:
        named = " ".join(rng.sample(self._words, 2)).title()
        number = words.number(rng, rng.randint(3, 8))
        value = rng.choice([number, number, named, words.name(rng)])
        return rng.choice(_FACTS).format(*rng.sample(self._words, 2), value)


def _read(part: Part, offset: int, count: int) -> list[int]:
    """The part's end runs on into its start."""
    ids: list[int] = []
    while len(ids) < count:
        for span in part.pieces(offset, count - len(ids)):
            ids += part.corpus.read(*span).tolist()
        offset = 0
    return ids
