"""The engine that a model keeps from one `generate` to the next, for its graphs and its cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from longreach.checkpoint.memory import free_bytes
from longreach.engine import Engine, Event, Sampling
from longreach.engine.budget import Options
from longreach.errors import LongreachError
from longreach.layers import Layer
from longreach.network import Network
from longreach.ops.backend import pick
from longreach.state import State
from longreach.state.weights import Weights
from longreach.text import Tokenizer

_CONTEXT_STEP = 256
_SNAPSHOTS = 8


class _Kept(NamedTuple):
    """`batch` and `context` are what the engine was asked for, and `setting` is all else."""

    engine: Engine
    batch: int
    context: int
    setting: object
    weights: Weights


# Not an attribute, so that copying or pickling a model leaves it behind.
_kept: WeakKeyDictionary[nn.Module, _Kept] = WeakKeyDictionary()


def release(model: nn.Module) -> None:
    _kept.pop(model, None)


def events(
    model: nn.Module,
    networks: tuple[Network, Literal["ngram"] | Network | None],
    tokenizer: Tokenizer,
    requests: Sequence[tuple[Sequence[int], Sampling]],
    options: Mapping[str, Any],
    *,
    state: State | None,
    watch: bool,
    stream: bool,
) -> Iterator[Event]:
    """The events of `requests`, numbered from 0, under a network and its draft.

    A call has the engine to itself, and hands it back if it runs to its end. No prefix outlives
    the call, so that a result never depends on earlier ones.
    """
    network, draft = networks
    longest = max((len(ids) + sampling.max_tokens for ids, sampling in requests), default=0)
    context = max(1, longest + (max(state.lengths) if state else 0))
    batch = min(max(1, len(requests)), 1024 if network.device.type == "cuda" else 64)
    options = {"snapshots": _SNAPSHOTS if len(requests) > 1 and not state else 0, **options}
    chosen = Options.parse(options)
    if "max_batch" in options:
        batch = min(batch, chosen.max_batch)
    both = nn.ModuleList(one for one in networks if isinstance(one, Network))
    tensors: dict[str, Tensor] = dict(both.named_parameters())
    layers = _layers(both.modules())
    setting = chosen, draft, tokenizer, tokenizer.stop_ids, layers, pick(next(network.parameters()))
    kept = _kept.pop(model, None)
    large_enough = kept is not None and kept.batch >= batch and kept.context >= context
    if not (kept and large_enough and kept.setting == setting and kept.weights.are(tensors)):
        kept = engine = None  # Its memory is free for the next.
        options = {"max_batch": batch, **options}
        roomy = context + -context % _CONTEXT_STEP
        with suppress(LongreachError):
            engine = Engine(network, tokenizer, draft, **{"max_context": roomy, **options})
        if engine is None or engine.budget.max_batch < batch:
            roomy, engine = context, None
            engine = Engine(network, tokenizer, draft, **{"max_context": context, **options})
        kept = _Kept(engine, batch, roomy, setting, Weights(tensors))
    ids = [kept.engine.submit(*request, state=state, watch=watch) for request in requests]

    def drain(kept: _Kept) -> Iterator[Event]:
        for event in kept.engine.drain(everything=stream):
            event.request -= ids[0]
            yield event
        kept.engine.clear_prefixes()
        held = sum(tensor.nbytes for *_, tensor in kept.engine.cache.named_tensors())
        if layers and 3 * held <= free_bytes(network.device):
            _kept[model] = kept

    return drain(kept)


def _layers(modules: Iterable[nn.Module]) -> list[object] | None:
    """The modules as a graph captures them, or None if a hook or a wrapper could change what they
    do with no trace in the weights, as switching off an adapter does."""
    described: list[object] = []
    for module in list(modules)[1:]:
        known = type(module).__module__.startswith(("longreach.", "torch.nn."))
        patched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        if patched or not (known or isinstance(module, Layer)):
            return None
        described.append((module, module.training, *map(id, module._buffers.values())))
    return described
