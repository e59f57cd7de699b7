"""Generative perplexity: how probable a judge model finds the text that a model writes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import log

from longreach.api import Model
from longreach.engine import Sampling
from longreach.errors import LongreachError
from longreach.evals.perplexity import Perplexity, measure_perplexity
from longreach.evals.statistics import Estimate, mean


@dataclass(frozen=True)
class Judgement:
    """Repeating one word pleases any judge, so the samples' entropy stands beside the score."""

    judged: Perplexity
    entropy: Estimate
    texts: list[str]

    def as_json(self) -> dict[str, object]:
        return self.judged.as_json() | {
            "entropy": self.entropy.mean,
            "entropy_stderr": self.entropy.stderr,
            "texts": self.texts,
        }


def judge_samples(
    model: Model,
    judge: Model,
    sampling: Sampling,
    *,
    samples: int,
    context: int = 1024,
    batch_size: int = 8,
    seed: int = 0,
) -> Judgement:
    """Sample from an empty prompt, and score each text as a document of its own."""
    if judge.spec.objective != "ar":
        raise LongreachError("the judge must be autoregressive: diffusion gives only a bound")
    each = [sampling.replace(seed=seed * samples + index) for index in range(samples)]
    written = model.complete([""] * samples, each, max_batch=batch_size)
    texts = [completion.text for completion in written if completion.text]
    if not texts:
        raise LongreachError(f"all {samples} samples are empty, so there is nothing to judge")
    return Judgement(
        measure_perplexity(judge, texts, context, batch_size=batch_size),
        mean([_entropy(judge.tokenizer.encode(text)) for text in texts]),
        texts,
    )


def _entropy(ids: Sequence[int]) -> float:
    """In nats, of the frequencies of the tokens within one text."""
    return sum(count / len(ids) * log(len(ids) / count) for count in Counter(ids).values())
