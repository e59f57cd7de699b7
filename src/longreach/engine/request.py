"""A request, from the queue to its last event."""

from dataclasses import InitVar, dataclass, field

import numpy as np

from longreach.engine.events import Logprob
from longreach.engine.settings import Sampling
from longreach.engine.transcript import Transcript
from longreach.state import CachedSequence, State
from longreach.text import Tokenizer


@dataclass(eq=False)
class Request:
    """`tokens` is the prompt and every token known since, of which `sequence` holds a prefix.

    Prefill commits the first `prefill_end` tokens, and pauses at each of `cuts` for a snapshot.
    The rest of the prompt, its last token or its unfinished block, opens the first decoding pass.
    A request that continues an `origin` has zeros for that state's `resumed` tokens, which are
    unknown; so it neither uses nor leaves snapshots.
    """

    id: int
    prompt: np.ndarray
    sampling: Sampling
    seed: int
    watch: bool
    tokenizer: InitVar[Tokenizer | None]
    prefill_end: int
    cuts: set[int]
    origin: State | None
    resumed: int
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    tokens: list[int] = field(init=False)
    transcript: Transcript = field(init=False)
    sequence: CachedSequence = field(init=False)

    def __post_init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokens = self.prompt.tolist()
        self.transcript = Transcript(tokenizer, self.tokens, self.sampling)

    @property
    def end(self) -> int:
        """The length of the prompt and the longest output."""
        return len(self.prompt) + self.sampling.max_tokens

    @property
    def to_prefill(self) -> int:
        return max(0, self.prefill_end - self.sequence.length)
