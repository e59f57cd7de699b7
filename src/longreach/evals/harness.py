"""A model for EleutherAI's lm-evaluation-harness, under either objective.

Importing this module registers it with the harness as `longreach`.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from longreach.api import Model, load
from longreach.engine import Sampling
from longreach.errors import LongreachError, unknown
from longreach.objectives import likelihoods
from longreach.source import open_source
from longreach.text import SubwordTokenizer, Tokenizer

T = TypeVar("T")

_BATCHES_A_GROUP = 8
_ROLLING_WINDOW = 2048
_GENERATED_TOKENS = 256
_GENERIC_TOKENIZERS = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_SAMPLING_KEYS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}

_log = logging.getLogger("longreach")


@register_model("longreach")
class HarnessModel(TemplateLM):
    """`pretrained` is a model or whatever `longreach.load` opens.

    Without `max_length` no prompt is cut. With it, a prompt loses its start or its middle, and
    `truncated` counts those that did. Diffusion draws `samples` masks for each block it scores.

    Prompts are split as the harness's `hf` model would split them for the checkpoint `source`,
    which is `pretrained` if that is a name. With neither, the model's own tokenizer splits them.
    """

    def __init__(
        self,
        pretrained: Model | str | Path,
        *,
        source: str | Path | None = None,
        batch_size: int | str = 16,
        max_length: int | None = None,
        truncation: str = "left",
        samples: int = 32,
        seed: int = 0,
        device: str = "auto",
        dtype: str = "auto",
    ) -> None:
        super().__init__()
        if truncation not in ("left", "middle"):
            raise unknown("truncation", truncation, ["left", "middle"])
        if not str(batch_size).isdecimal() or int(batch_size) < 1:
            raise LongreachError(f"batch_size must be a positive number, got {batch_size!r}")
        if isinstance(pretrained, Model):
            self.model = pretrained
        else:
            self.model, source = load(pretrained, device, dtype), source or pretrained
        own = self.model.tokenizer
        self._splitter = own if source is None else _as_in_transformers(own, source)
        self.batch_size, self.samples, self.seed = int(batch_size), samples, seed
        self.max_length, self.truncation, self.truncated = max_length, truncation, 0
        self._device = self.model.device

    @property
    def eot_token_id(self) -> int:
        end = self.model.tokenizer.eos_id
        return self.tok_encode("\n")[-1] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self.model.tokenizer.bos_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.model.tokenizer.fingerprint

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        tokenizer = self.model.tokenizer
        if not add_generation_prompt:
            *earlier, begun = chat_history
            return self.apply_chat_template(earlier) + begun["content"]
        return tokenizer.backend.decode(tokenizer.encode_chat(chat_history), False)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer = self._splitter
        ids = tokenizer.encode_prompt(string) if string else list(tokenizer.prefix_ids)
        return ids[len(tokenizer.prefix_ids) :] if add_special_tokens is False else ids

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        size = self.max_length or _ROLLING_WINDOW
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, size, 1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for owner, (log_prob, _) in zip(owners, self._score(windows), strict=True):
            totals[owner] += log_prob
        self._remember("loglikelihood_rolling", [r.args for r in requests], totals)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, samplings = [], []
        for index, request in enumerate(requests):
            text, options = request.args
            sampling = self._sampling(options, crc32(f"{self.seed}/{index}".encode()))
            prompts.append(self._cut(self._splitter.encode_prompt(text), sampling.max_tokens))
            samplings.append(sampling)

        def complete(group: list[int]) -> list[str]:
            asked = [prompts[i] for i in group], [samplings[i] for i in group]
            return [reply.text for reply in self.model.complete(*asked, max_batch=self.batch_size)]

        texts = self._in_groups(complete, [len(prompt) for prompt in prompts], "generating")
        self._remember("generate_until", [r.args for r in requests], texts)
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        # The continuation's last token is predicted, not fed.
        scores = self._score(
            [(self._cut(given, len(rest) - 1), rest) for _, given, rest in requests]
        )
        self._remember("loglikelihood", [texts for texts, _, _ in requests], scores)
        return scores

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        if self.model.spec.objective == "diffusion" and not self.model.tokenizer.prefix_ids:
            # Diffusion was trained with nothing before a document's first token.
            pairs = [
                ([] if given == [self.prefix_token_id] else given, rest) for given, rest in pairs
            ]
        # The options of one question share their noise, which then cancels between them.
        seeds = [crc32(f"{self.seed}/{given}".encode()) for given, _ in pairs]

        def score(group: list[int]) -> list[tuple[float, bool]]:
            scores = likelihoods(
                self.model.network,
                [pairs[i] for i in group],
                batch_size=self.batch_size,
                samples=self.samples,
                seed=[seeds[i] for i in group],
            )
            return [(scored.log_prob, scored.greedy) for scored in scores]

        return self._in_groups(score, [len(given) + len(rest) for given, rest in pairs], "scoring")

    def _in_groups(
        self, answer: Callable[[list[int]], list[T]], lengths: Sequence[int], doing: str
    ) -> list[T]:
        """Answer requests by index, with progress. The longest go first, to fail early."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        size = _BATCHES_A_GROUP * self.batch_size
        answers: dict[int, T] = {}
        with tqdm(total=len(order), desc=doing, disable=None) as bar:
            for group in (order[first : first + size] for first in range(0, len(order), size)):
                answers.update(zip(group, answer(group), strict=True))
                bar.update(len(group))
        return [answers[index] for index in range(len(order))]

    def _sampling(self, options: dict[str, Any], seed: int) -> Sampling:
        given = dict(normalize_gen_kwargs(options, _GENERATED_TOKENS))
        sampled, stop, limit = given.pop("do_sample"), given.pop("until"), given.pop("max_gen_toks")
        if given.pop("num_beams", 1) != 1:
            raise LongreachError("the task asks for beam search, which the engine does not offer")
        if others := given.keys() - _SAMPLING_KEYS:
            raise unknown("generation setting", min(others), _SAMPLING_KEYS)
        chosen = given if sampled else given | {"temperature": 0}
        stop = [text for text in stop if text]
        return Sampling.parse(chosen | {"max_tokens": limit, "stop": stop, "seed": seed})

    def _cut(self, prompt: list[int], reserved: int) -> list[int]:
        if self.max_length is None or len(prompt) + reserved <= self.max_length:
            return prompt
        room = self.max_length - reserved
        if room < 1:
            raise LongreachError(
                f"an answer of {reserved} tokens leaves no room for a prompt within the "
                f"length limit of {self.max_length}"
            )
        if not self.truncated:
            _log.warning(
                "cutting prompts at the %s to fit %d tokens", self.truncation, self.max_length
            )
        self.truncated += 1
        head = room // 2 if self.truncation == "middle" else 0
        return prompt[:head] + prompt[head - room :]

    def _remember(self, kind: str, questions: Sequence[Any], answers: Sequence[Any]) -> None:
        for question, answer in zip(questions, answers, strict=True):
            self.cache_hook.add_partial(kind, question, answer)


def _as_in_transformers(own: Tokenizer, source: str | Path) -> Tokenizer:
    """The tokenizer as transformers would load it, so that scores match other people's.

    transformers rebuilds a named class of tokenizer from its vocabulary, and may drop rules that
    tokenizer.json has: SmolLM2's loses its splitting of digits.
    """
    files = open_source(source)
    named = files.json("tokenizer_config.json", required=False).get("tokenizer_class")
    if named in _GENERIC_TOKENIZERS or not isinstance(own, SubwordTokenizer):
        return own
    import transformers

    if not hasattr(transformers, named):  # The class is the checkpoint's own code.
        return own
    folder = files.path("tokenizer.json").parent
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return SubwordTokenizer(theirs.backend_tokenizer, own.eos_id, own.named)
