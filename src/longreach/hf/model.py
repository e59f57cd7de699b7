"""Any Longreach network as one of transformers' causal language models."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from longreach.api import Model
from longreach.api.inputs import packed_labels, unpack
from longreach.checkpoint.folder import ADAPTERS
from longreach.errors import LongreachError
from longreach.hf.config import LongreachConfig
from longreach.hf.denoising import generate_by_blocks
from longreach.network import Network
from longreach.objectives import IGNORED, Batch, Loss, objective_for
from longreach.state import Sequences, State, Step


@dataclass
class Past:
    """`past_key_values`: a state, and the columns, padding included, that it has seen."""

    state: State
    columns: int = 0
    is_compileable = is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.state = self.state.select(beam_idx.tolist())


class LongreachForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LongreachConfig
    base_model_prefix = "network"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    # The state cannot be rolled back, which assisted generation needs.
    _is_stateful = True
    _no_split_modules = ["Network"]  # noqa: RUF012

    def __init__(self, config: LongreachConfig) -> None:
        super().__init__(config)
        self.network = Network(config.model_spec())
        self.post_init()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path | None,
        *args: Any,
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Any:
        source = pretrained_model_name_or_path
        folder = Path(source or "", kwargs.get("subfolder") or "")
        if source and (folder / ADAPTERS).exists():
            raise LongreachError(
                f"{folder} holds only LoRA's adapters; merge them with their base first: "
                f"longreach export {folder} --out DIR"
            )
        model, info = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        if info["missing_keys"]:
            raise LongreachError(f"the checkpoint lacks the tensor {min(info['missing_keys'])}")
        return (model, info) if output_loading_info else model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Past | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """A `position_ids` of 0 starts a new document. A diffusion model given `labels` returns
        its own loss, on the tokens whose label is not −100, and no logits."""
        for name in ("inputs_embeds", "output_attentions"):
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise LongreachError(f"Longreach's models do not support {name}")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if mask.ndim != 2:
            raise LongreachError("attention_mask must be (batch, length)")
        mask = mask[:, -input_ids.shape[1] :].bool()
        recorded = kwargs.get("output_hidden_states")
        recorded = self.config.output_hidden_states if recorded is None else recorded
        spec, items = self.network.spec, num_items_in_batch
        if labels is not None:
            if past_key_values is not None:
                raise LongreachError("labels cannot be scored from past_key_values")
            if recorded and spec.objective == "diffusion":
                raise LongreachError("diffusion's loss runs on noised ids, so has no hidden states")
            labels = packed_labels(labels, input_ids, mask, spec)
        # A pass from a state records no gradients, so `use_cache` is ignored in training.
        caching = use_cache and labels is None and not (self.training and torch.is_grad_enabled())
        with ExitStack() as hooks:
            streams = hooks.enter_context(self.network.recording()) if recorded else []
            if past_key_values is not None or caching:
                last = 0 if recorded else logits_to_keep
                output = self._continue(input_ids, mask, past_key_values, last)
            elif labels is not None and spec.objective == "diffusion":
                output = self._diffusion_loss(input_ids, mask, position_ids, labels, items)
            else:
                output = self._one_pass(input_ids, mask, position_ids, labels, items)
        if output.logits is not None:
            output.logits = output.logits[:, -logits_to_keep:]
        if recorded:
            del streams[-2]  # transformers gives the last block's only after the norm.
            padded = (unpack(stream, input_ids.shape, mask) for stream in streams)
            output["hidden_states"] = tuple(rows.to(self.network.dtype) for rows in padded)
        return output.to_tuple() if return_dict is False else output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if self.network.spec.objective == "diffusion":
            return generate_by_blocks(self.network, self.generation_config, *args, **kwargs)
        return super().generate(*args, **kwargs)

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def get_output_embeddings(self) -> nn.Module | None:
        return None if self.network.spec.tie_embeddings else self.network.head

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> None:
        raise LongreachError("a Longreach model's vocabulary is fixed by its spec")

    def _cached_model(self) -> Model:
        """A `Model` on the same network. As a submodule it would list every weight twice."""
        model = vars(self).get("_model")
        if model is None or model.network is not self.network:
            model = Model(self.network)
            object.__setattr__(self, "_model", model)
        return model

    def _continue(self, ids: Tensor, mask: Tensor, past: Past | None, last: int) -> Any:
        model = self._cached_model()
        past = past or Past(model.new_state(len(ids)))
        unpadded_end = last and bool(mask[:, -last:].all())
        wanted = min(last, ids.shape[1]) if unpadded_end else None
        logits = model(ids, past.state, mask=None if mask.all() else mask, last=wanted)
        past.columns += ids.shape[1]
        return CausalLMOutputWithPast(logits=logits, past_key_values=past)

    def _one_pass(
        self, ids: Tensor, mask: Tensor, positions: Tensor | None, labels: Tensor | None, items: Any
    ) -> Any:
        network, tokens = self.network, ids[mask]
        sequences = Sequences.of_lengths(_lengths(mask, positions), ids.device)
        step = Step.whole(sequences, len(tokens), network.spec.block_size)
        hidden, reports = network(tokens, step)
        logits = network.logits(unpack(hidden, ids.shape, mask))
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        # No token predicts the first of a document. Callers expect logits, so the loss uses them.
        following = labels.masked_fill(step.positions == 0, IGNORED).roll(-1)
        targets = torch.full_like(ids, IGNORED, dtype=torch.int64).index_put((mask,), following)
        terms = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        loss = Loss(terms.sum(), terms.detach(), reports).mean(int(following.ge(0).sum()), items)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def _diffusion_loss(
        self, ids: Tensor, mask: Tensor, positions: Tensor | None, labels: Tensor, items: Any
    ) -> Any:
        batch = Batch.labelled(ids[mask], labels, _lengths(mask, positions))
        end = getattr(self.config, "eos_token_id", None)
        objective = objective_for(self.network.spec, end[0] if isinstance(end, list) else end)
        loss = objective.loss(self.network, objective.collate(batch, ids.device))
        return CausalLMOutputWithPast(loss=loss.mean(objective.target_count(batch), items))

    def _init_weights(self, module: nn.Module) -> None:
        """The network initialises itself."""

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        self.gradient_checkpointing = enable
        for block in self.network.blocks:
            vars(block).pop("forward", None)
            if enable:
                vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "") -> None:
        """Does nothing, for the reason that `LongreachConfig.register_for_auto_class` gives."""


def _lengths(mask: Tensor, positions: Tensor | None) -> list[int]:
    """The documents' lengths. One starts at each row's first token, and at each position 0."""
    starts = mask.cumsum(1) == 1
    if positions is not None:
        starts |= positions == 0
    return F.pad(starts[mask], (0, 1), value=True).nonzero().flatten().diff().tolist()
