"""Where a run's first weights come from: a saved model, one in memory, or a random draw.

They arrive a tensor or a block at a time, so that a rank needs room for its own share alone.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from longreach.checkpoint import write_model
from longreach.checkpoint.adapters import AdapterManifest, address, open_base, weights_checksum
from longreach.checkpoint.weights import StoredWeights, stored_dtype
from longreach.errors import LongreachError
from longreach.interop.loading import open_model
from longreach.network import Network
from longreach.network.network import build_parts
from longreach.ops.quantized import refuse_training
from longreach.source import open_source
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer
from longreach.train.config import TrainConfig
from longreach.train.run import RunFolder, TrainingRun
from longreach.train.world import reseed

if TYPE_CHECKING:
    from longreach.api import Model

_CPU = torch.device("cpu")


class Pretrained(NamedTuple):
    spec: ModelSpec
    tokenizer: Tokenizer
    context: int | None = None

    def context_after(self, spec: ModelSpec, length: int) -> int | None:
        """What a model states once it is tuned on rows of `length`, perhaps with another RoPE."""
        return max(self.context, length) if self.context and spec == self.spec else None


def initial_model(config: TrainConfig) -> Pretrained | None:
    """The model that `config.init` names, if any. Its weights are checked, but not read."""
    if config.init is None:
        return None
    weights, tokenizer = open_model(config.init, tokenizer=config.tokenizer)
    weights.stream(_CPU, torch.float32)
    return Pretrained(weights.spec, tokenizer, weights.context)


def without_memory(spec: ModelSpec) -> Network:
    with torch.device("meta"):
        return Network(spec)


def config_for(model: "Model", config: TrainConfig) -> TrainConfig:
    """`config` for a model in memory, in which what the caller froze stays frozen."""
    if not isinstance(getattr(model, "network", None), Network) or not hasattr(model, "tokenizer"):
        raise LongreachError(
            f"model must be a longreach.Model, got {model!r:.60}; a saved one is the setting init"
        )
    if model.network.quantization:
        refuse_training()
    if config.init or config.tokenizer:
        raise LongreachError("a model in memory takes the place of init and tokenizer; unset them")
    own, plain = model.network.state_dict(), without_memory(model.spec).state_dict()
    if odd := [
        n for n in own | plain if n not in own.keys() & plain or own[n].shape != plain[n].shape
    ]:
        raise LongreachError(
            f"the model differs from its spec at {odd[0]}; merge any adapters of your own first"
        )
    frozen = {name: 0 for name, w in model.network.named_parameters() if not w.requires_grad}
    if config.lora.rank or not frozen:
        return config
    return config.overridden({"optimizer.rate_scales": config.optimizer.rate_scales | frozen})


def keep_base(
    folder: RunFolder, config: TrainConfig, start: Pretrained, model: "Model | None"
) -> AdapterManifest | None:
    """Save first weights that could not be had again, and describe the base of a LoRA run."""
    if model is not None:
        write_model(folder.base, model.spec, model.network.state_dict(), start.tokenizer)
    elif config.lora.rank and config.init is None:
        dtype = torch.bfloat16 if config.system.precision == "bf16" else torch.float32
        layout = without_memory(start.spec).to(dtype).state_dict()
        reseed(_CPU, config.seed)
        write_model(folder.base, start.spec, layout, start.tokenizer, _drawn(start.spec))
    if not config.lora.rank:
        return None
    own = folder.base.exists()
    base = open_source(folder.base if own else str(config.init))
    return AdapterManifest(
        base=f"../{folder.base.name}" if own else address(base),
        base_checksum=weights_checksum(base),
        scale=config.lora.scale,
    )


def base_weights(run: TrainingRun) -> StoredWeights | None:
    """The stored weights from which the run starts, with their files on this machine."""
    folder, adapters = run.folder, run.identity.adapters
    name = adapters.base if adapters else run.config.init
    name = str(folder.base) if folder.base.exists() else name
    if name is None:
        return None
    weights, _ = open_model(name, tokenizer=run.tokenizer)
    for shard in {stored.shard for stored in weights.source.tensors.values()}:
        weights.source.path(shard)
    return weights


def require_same_base(run: TrainingRun) -> None:
    if run.identity.adapters:
        remedy = "if the original is elsewhere, name its place with --init"
        open_base(run.identity.adapters, run.folder.model, remedy)


def frozen_dtype(config: TrainConfig, base: StoredWeights | None) -> torch.dtype:
    """16 bits, unless the run computes in fp32 and they would round the weights."""
    if config.system.precision == "bf16":
        return torch.bfloat16
    stored = stored_dtype(base.source) if base and not base.adapters else torch.float32
    return stored if stored.itemsize == 2 else torch.float32


def first_weights(spec: ModelSpec, base: StoredWeights | None) -> Iterable[tuple[str, Tensor]]:
    return base.stream(_CPU, torch.float32) if base else _drawn(spec)


def _drawn(spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """New weights are drawn on the CPU a module at a time, the same on any device and ranks."""
    for path, module in build_parts(spec):
        yield from module.state_dict(prefix=f"{path}.").items()


@torch.no_grad()
def take_weights(model: "Model", folder: RunFolder) -> None:
    """Give the caller's model the run's weights, on its own device and in its own type."""
    weights, _ = open_model(folder.model, tokenizer=model.tokenizer)
    model.stated_context = weights.context
    if weights.spec != model.spec:  # RoPE or the window has changed.
        model.network = weights.network(model.device, model.dtype).train(model.training)
        return
    held = model.network.state_dict()
    for name, tensor in weights.stream(_CPU, torch.float32):
        held[name].copy_(tensor)
