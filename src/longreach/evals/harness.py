"""A model for EleutherAI's lm-evaluation-harness, under either objective.

Importing this module registers it with the harness as `longreach`.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from longreach.api import Model, load
from longreach.engine import Completion, Sampling
from longreach.errors import LongreachError, unknown
from longreach.objectives import likelihoods
from longreach.text import Chat, split_joined

T = TypeVar("T")

_BATCHES_A_GROUP = 8
_LARGEST_AUTO_BATCH = 64
_ROLLING_WINDOW = 2048
_GENERATED_TOKENS = 256
_SAMPLING_KEYS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}

_log = logging.getLogger("longreach")


@register_model("longreach")
class HarnessModel(TemplateLM):
    """`pretrained` is a model or whatever `longreach.load` opens, and `source` its name in results.

    Without `max_length` no prompt is cut. With it, a prompt loses its start or its middle, and
    `truncated` counts those that did. Diffusion draws `samples` masks for each block it scores.

    The arguments from `max_batch_size` on mean what they do for the harness's `hf` model, but a
    checkpoint's code is never run, trusted or not. A `batch_size` of "auto" starts at
    `max_batch_size`, and halves whenever the GPU runs out of memory.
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
        quantize: str | None = None,
        max_batch_size: int | None = None,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        if others:
            known = signature(HarnessModel.__init__).parameters.keys() - {"self", "others"}
            raise unknown("argument", min(others), known)
        if truncation not in ("left", "middle"):
            raise unknown("truncation", truncation, ["left", "middle"])
        self._shrinks = re.fullmatch(r"auto(:\d+)?", str(batch_size)) is not None
        sizes = [] if self._shrinks else [_count(batch_size, "batch_size")]
        sizes += [] if max_batch_size is None else [_count(max_batch_size, "max_batch_size")]
        # "main" is the `hf` model's default, which it also takes for a folder.
        revision = None if revision in (None, "main") else str(revision)
        if not isinstance(pretrained, Model):
            source = source or pretrained
            pretrained = load(
                pretrained, device, dtype, quantize=quantize, revision=revision, tokenizer=tokenizer
            )
        elif revision or tokenizer or quantize:
            raise LongreachError(
                "quantize, revision and tokenizer need a model's name, not a loaded model"
            )
        self.model, self._source, self._revision = pretrained, source, revision
        self.batch_size = min(sizes, default=_LARGEST_AUTO_BATCH)
        self.samples, self.seed = samples, seed
        self.max_length, self.truncation, self.truncated = max_length, truncation, 0
        self._device, self._prefix_token_id = self.model.device, prefix_token_id
        self._template_variables = chat_template_args
        self._opening = list(self.model.tokenizer.prefix_ids if add_bos_token is None else ())
        if add_bos_token and self.model.tokenizer.bos_id is not None:
            self._opening = [self.model.tokenizer.bos_id]
        elif add_bos_token:
            _log.warning("add_bos_token adds nothing, since the tokenizer has no such token")

    @property
    def eot_token_id(self) -> int:
        end = self.model.tokenizer.eos_id
        return self.tok_encode("\n")[-1] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        given, start = self._prefix_token_id, self.model.tokenizer.bos_id
        return given if given is not None else self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of prompts, which depend on the template too."""
        template = repr((self.model.tokenizer.template, self._template_variables))
        return f"{self.model.tokenizer.fingerprint}-{crc32(template.encode()):08x}"

    def get_model_info(self) -> dict[str, str | None]:
        return {
            "model_source": None if self._source is None else str(self._source),
            "model_revision": self._revision,
            "model_dtype": str(self.model.dtype),
            **({"model_quantization": how} if (how := self.model.quantization) else {}),
        }

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template not in (None, False, True, "default"):
            raise LongreachError(f"only the default chat template is read, not {chat_template!r}")
        template = self.model.tokenizer.template
        return template.source if template and chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {
            "continue_final_message": not add_generation_prompt,
            "chat_template_kwargs": self._template_variables,
        }
        return self.model.tokenizer.render(Chat.of(chat_history, True, options), special=True).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        ids = self.model.tokenizer.encode(string, special=True)
        begun = ids[: len(self._opening)] == self._opening
        return ids if begun or add_special_tokens is False else self._opening + ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness scores the white space that ends a context with the continuation."""
        own, joined = map(self.tok_encode, (context.rstrip(), context + continuation))
        given, rest = split_joined(own, joined, continuation)
        return given or [self.prefix_token_id], rest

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
            prompt = self.tok_encode(text) or [self.prefix_token_id]
            prompts.append(self._cut(prompt, sampling.max_tokens))
            samplings.append(sampling)

        def complete(group: list[int]) -> list[str]:
            asked = [prompts[i] for i in group], [samplings[i] for i in group]
            return list(map(self._answer, self.model.complete(*asked, max_batch=self.batch_size)))

        texts = self._in_groups(complete, [len(prompt) for prompt in prompts], "generating")
        self._remember("generate_until", [r.args for r in requests], texts)
        return texts

    def _answer(self, reply: Completion) -> str:
        """The harness marks a reply as a text of its own, which SentencePiece opens unspaced."""
        spaced = self.model.tokenizer.decode(reply.token_ids).startswith(" ")
        return reply.text if spaced else reply.text.removeprefix(" ")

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
        answers: dict[int, T] = {}
        with tqdm(total=len(order), desc=doing, disable=None) as bar:
            while group := order[len(answers) : len(answers) + _BATCHES_A_GROUP * self.batch_size]:
                try:
                    answers.update(zip(group, answer(group), strict=True))
                    bar.update(len(group))
                except torch.OutOfMemoryError:
                    if not self._shrinks or self.batch_size == 1:
                        raise
                    self.batch_size //= 2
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


def _count(value: object, name: str) -> int:
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise LongreachError(f"{name} must be a positive number, got {value!r}")
    return int(str(value))
