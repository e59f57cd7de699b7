"""A network with its tokenizer, for batches of ids and for text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

import torch
from torch import Tensor, nn

from longreach.api import generation, inputs, kept_engine
from longreach.api.generation import Prompt
from longreach.checkpoint import write_model
from longreach.checkpoint.weights import StoredWeights
from longreach.engine import Completion, Engine, Event, Sampling
from longreach.engine.budget import Options
from longreach.errors import LongreachError
from longreach.interop.loading import open_model
from longreach.network import Network, parameter_groups
from longreach.objectives import Batch, Likelihood, likelihoods, objective_for
from longreach.ops.placement import resolve_device, resolve_dtype
from longreach.spec.model import ModelSpec
from longreach.spec.summary import check_quantization
from longreach.state import Rows, Sequences, State, Step
from longreach.state.weights import Weights
from longreach.text import Tokenizer, byte_tokenizer

Draft: TypeAlias = "Literal['ngram'] | Model | None"


class Model(nn.Module):
    """A language model. `Model(spec)` has random weights and reads bytes.

    `stated_context` is the length that its checkpoint says that it suits. It sets no limit.
    """

    tokenizer: Tokenizer
    stated_context: int | None = None

    def __init__(self, spec: ModelSpec | Network, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        if not isinstance(spec, ModelSpec | Network):
            raise LongreachError(
                f"a Model needs a spec, got {spec!r:.60}; use longreach.preset for an "
                "architecture's name, or longreach.load for a saved model"
            )
        if not isinstance(tokenizer, Tokenizer | None):
            raise LongreachError(
                "tokenizer must be a Longreach model's tokenizer, as `load(...).tokenizer` is, got "
                f"{type(tokenizer).__module__}.{type(tokenizer).__name__}"
            )
        self.network = spec if isinstance(spec, Network) else Network(spec)
        self.tokenizer = tokenizer or byte_tokenizer(self.spec)

    @property
    def spec(self) -> ModelSpec:
        return self.network.spec

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.dtype

    @property
    def quantization(self) -> str | None:
        """`"int8"` if the matrices are held in 8 bits. `dtype` is then that of all else."""
        return self.network.quantization

    def new_state(self, batch_size: int = 1) -> State:
        """An empty memory for `batch_size` sequences, on the model's device."""
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise LongreachError(f"batch_size must be a whole number from 1, got {batch_size!r}")
        return State(self.spec, batch_size, self.dtype, self.device, self._current_weights())

    def load_state(self, path: str | Path) -> State:
        """Resume what `State.save` wrote. A state from other weights is refused."""
        file = Path(path).expanduser()
        return State.load(file, self.spec, self.dtype, self.device, self._current_weights())

    def forward(
        self,
        ids: Tensor,
        state: State | None = None,
        keep: int | Sequence[int] | None = None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        last: int | None = None,
    ) -> Tensor:
        """Logits (batch, length, vocabulary) for ids (batch, length).

        With a `state`, each row continues its sequence, and its first `keep` tokens (by default
        all) join the state. Such a call records no gradients.

        `mask` is false at padding, on either side; padding is never computed and its logits are
        zero. `cu_seqlens` packs several documents in one row. `last` asks only for the logits of
        each sequence's last tokens, (sequences, last, vocabulary), and skips the work for the rest.
        """
        ids, mask, tokens, sequences = inputs.pack(ids, mask, cu_seqlens, self.spec, self.device)
        if isinstance(state, State):
            logits = self._continue(tokens, sequences, state, keep, last)
        elif state is not None:
            raise LongreachError(
                f"state must come from new_state, got a {type(state).__name__}; "
                "a padding mask is given as mask="
            )
        elif keep is None:
            logits = self._one_pass(tokens, sequences, last)
        else:
            raise LongreachError("keep needs a state")
        if last is not None:
            return logits.unflatten(0, (sequences.count, last))
        return inputs.unpack(logits, ids.shape, mask)

    def hidden_states(
        self, ids: Tensor, *, mask: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> list[Tensor]:
        """The residual stream after each block, (batch, length, width), in at least fp32."""
        ids, mask, tokens, sequences = inputs.pack(ids, mask, cu_seqlens, self.spec, self.device)
        with self.network.recording() as streams:
            self.network(tokens, Step.whole(sequences, len(tokens), self.spec.block_size))
        return [inputs.unpack(stream, ids.shape, mask) for stream in streams[1:-1]]

    def loss(
        self,
        ids: Tensor,
        labels: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """The mean loss that `train` reports. Auxiliary losses add to its gradient alone.

        `labels` line up with `ids`, which are their default, and -100 is not scored. Autoregression
        predicts each from the ids before it. Diffusion masks scored ids, with noise from `seed` or
        else from torch's generator. `mask` and `cu_seqlens` are as in `forward`.
        """
        if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**64):
            raise LongreachError(f"seed must be a whole number from 0 to 2**64 - 1, got {seed!r}")
        host = torch.device("cpu")
        ids, mask, tokens, sequences = inputs.pack(ids, mask, cu_seqlens, self.spec, host)
        labels = inputs.packed_labels(ids if labels is None else labels, ids, mask, self.spec)
        lengths = sequences.cu_seqlens.diff().tolist()
        batch = Batch.labelled(tokens, labels, lengths, None if seed is None else int(seed))
        objective = objective_for(self.spec, self.tokenizer.eos_id)
        if not (count := objective.target_count(batch)):
            first = ", and nothing predicts a sequence's first token" if objective.overlap else ""
            raise LongreachError(f"no token is scored: -100 and padding are not{first}")
        loss = objective.loss(self.network, objective.collate(batch, self.device))
        minimised = loss.mean(count)
        return loss.total.detach() / count + (minimised - minimised.detach())

    @overload
    def generate(self, prompt: str, *, stream: Literal[False] = ..., **settings: Any) -> str: ...
    @overload
    def generate(self, prompt: str, *, stream: Literal[True], **settings: Any) -> Iterator[str]: ...
    @overload
    def generate(
        self, prompt: list[str], *, stream: Literal[False] = ..., **settings: Any
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: list[str], *, stream: Literal[True], **settings: Any
    ) -> Iterator[tuple[int, str]]: ...

    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        stream: bool = False,
        state: State | None = None,
        draft: Draft = None,
        **settings: Any,
    ) -> Any:
        """The text that follows a prompt, or a list of texts for a list of prompts.

        `settings` are the fields of `Sampling`: max_tokens, temperature, top_k, top_p, seed, stop
        and more; an engine's `Options` may be among them. With `stream`, the result is an iterator
        of pieces of text, or for a list of (index, piece). Each prompt continues a `state`, which
        stays as it is. `draft` is "ngram" or a smaller model, and changes only the speed.
        """
        single = isinstance(prompt, str)
        prompts: Sequence[str] = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(prompts, Sequence) or not all(isinstance(p, str) for p in prompts):
            raise LongreachError("generate takes a text or a list of texts; for ids use complete")
        options = {name: settings.pop(name) for name in Options.model_fields if name in settings}
        sampling = self.sampling(**settings)
        events = self._events(prompts, sampling, stream, state=state, draft=draft, **options)
        events = generation.warning_if_cut(events, sampling)
        if stream:
            return (e.text if single else (e.request, e.text) for e in events if e.text)
        texts = [completion.text for completion in generation.collect(events, len(prompts))]
        return texts[0] if single else texts

    def complete(
        self, prompts: Sequence[Prompt], sampling: Sampling | Sequence[Sampling], **options: Any
    ) -> list[Completion]:
        """Text, token ids and log-probabilities for each prompt, which is a text or token ids."""
        return generation.collect(self._events(prompts, sampling, False, **options), len(prompts))

    def events(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | Sequence[Sampling],
        *,
        state: State | None = None,
        draft: Draft = None,
        watch: bool = False,
        **options: Any,
    ) -> Iterator[Event]:
        """What `complete` gathers, as it happens. An event's `request` is its prompt's index."""
        return self._events(
            prompts, sampling, True, state=state, draft=draft, watch=watch, **options
        )

    def release_engine(self) -> None:
        """Free the cache and the graphs that `generate`, `complete` and `events` keep."""
        kept_engine.release(self)

    def sampling(self, **settings: Any) -> Sampling:
        """Checked settings, with the checkpoint's recommended ones for those not given."""
        return generation.sampling_for(self.tokenizer, settings)

    def engine(self, draft: Draft = None, **options: Any) -> Engine:
        """An engine that keeps its graphs and cached prefixes from one request to the next."""
        return Engine(self.network, self.tokenizer, self._drafting(draft), **options)

    def likelihoods(
        self,
        pairs: Iterable[tuple[Prompt, Prompt]],
        *,
        batch_size: int = 16,
        samples: int = 32,
        seed: int = 0,
    ) -> list[Likelihood]:
        """The log-likelihood of each (context, continuation), given as texts or token ids.

        Two texts are tokenised as one, and a token that spans the join is scored. The result is
        exact under autoregression. Under diffusion it is a lower bound, estimated from `samples`
        masks of each block; all pairs get the same masks.
        """
        encoded = generation.scored_pairs(self.tokenizer, pairs)
        return likelihoods(self.network, encoded, batch_size=batch_size, samples=samples, seed=seed)

    def parameter_groups(self, learning_rate: float, weight_decay: float) -> list[dict[str, Any]]:
        """Groups for `torch.optim.AdamW`, with the rates and decays of the parameterisation."""
        return parameter_groups(self.network, learning_rate, weight_decay)

    def save(self, folder: str | Path) -> None:
        """Write config.json, model.safetensors and the tokenizer."""
        write_model(
            folder, self.spec, self.network.state_dict(), self.tokenizer,
            quantization=self.quantization, context=self.stated_context,
        )  # fmt: skip

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.release_engine()  # A model that moves leaves nothing on its old device.
        return super()._apply(*args, **kwargs)

    def _events(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | Sequence[Sampling],
        stream: bool,
        /,
        *,
        state: State | None = None,
        draft: Draft = None,
        watch: bool = False,
        **options: Any,
    ) -> Iterator[Event]:
        requests = generation.requests(self.tokenizer, prompts, sampling, state)
        networks = self.network, self._drafting(draft)
        return kept_engine.events(
            self,
            networks,
            self.tokenizer,
            requests,
            options,
            state=state,
            watch=watch,
            stream=stream,
        )

    def _drafting(self, draft: Draft) -> Literal["ngram"] | Network | None:
        if not isinstance(draft, Model):
            return draft
        generation.check_draft_tokenizer(self.tokenizer, draft.tokenizer)
        return draft.network

    def _current_weights(self) -> Weights:
        return Weights(dict(self.network.named_parameters()))

    def _logits(self, tokens: Tensor, step: Step) -> Tensor:
        return self.network.logits(self.network(tokens, step).hidden)

    def _one_pass(self, tokens: Tensor, sequences: Sequences, last: int | None) -> Tensor:
        rows = None
        if last is not None:
            lengths = sequences.cu_seqlens.diff().tolist()
            rows = Rows.last(inputs.wanted_counts(last, lengths), lengths, tokens.device)
        return self._logits(tokens, Step.whole(sequences, len(tokens), self.spec.block_size, rows))

    @torch.no_grad()
    def _continue(
        self,
        tokens: Tensor,
        sequences: Sequences,
        state: State,
        keep: int | Sequence[int] | None,
        last: int | None,
    ) -> Tensor:
        state.bind(self.spec, self.dtype, self.device, self._current_weights())
        lengths = sequences.cu_seqlens.diff().tolist()
        kept = inputs.kept_counts(keep, lengths)
        if not state.batch_size == len(lengths) == len(kept):
            raise LongreachError(
                f"the state has {state.batch_size} sequences, but ids has {len(lengths)} "
                f"and keep {len(kept)}"
            )
        wanted = None if last is None else inputs.wanted_counts(last, lengths)
        with state.advancing(lengths, kept, wanted) as step:
            return self._logits(tokens, step)


def load(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    *,
    quantize: str | None = None,
    revision: str | None = None,
    tokenizer: str | Path | Tokenizer | None = None,
    config: Mapping[str, Any] | None = None,
    ntk_factor: float | None = None,
    allow_pickle: bool = False,
) -> Model:
    """The model in a run folder, a saved model's folder or a hub repository.

    `dtype` defaults to the stored type, and on a CPU to at least float32. `revision` is a branch,
    tag or commit, and may also be written `name@revision`. `tokenizer` replaces the model's own,
    and `config` some keys of its config.json. `ntk_factor` stretches RoPE's context.
    `allow_pickle` reads a pytorch_model.bin if there are no other weights, and only its tensors.

    `quantize="int8"` rounds each matrix to 8 bits as it is read. Such a model cannot be trained.
    """
    check_quantization(quantize)
    device = resolve_device(device)
    dtype = None if dtype is None else resolve_dtype(dtype, device)
    weights, chosen = open_model(
        source,
        revision=revision,
        tokenizer=tokenizer,
        config=config,
        ntk_factor=ntk_factor,
        allow_pickle=allow_pickle,
    )
    return read_model(weights, chosen, device, dtype, quantize)


def read_model(
    weights: StoredWeights, tokenizer: Tokenizer, device: torch.device, dtype: torch.dtype | None,
    quantize: str | None,
) -> Model:  # fmt: skip
    model = Model(weights.network(device, dtype, quantize), tokenizer).eval()
    model.stated_context = weights.context
    return model
