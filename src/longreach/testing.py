"""The contract that every architecture keeps, as checks that run on any spec.

All paths through a model compute one function. Each check builds the spec with random, perturbed
weights and compares two of those paths, or one path with the float64 references.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longreach.api import Model
from longreach.errors import LongreachError
from longreach.layers import Context, Layer
from longreach.layers.experts import Experts
from longreach.layers.linear import is_plain
from longreach.ops.backend import forced
from longreach.spec.model import ModelSpec
from longreach.state import Sequences, State, Step
from longreach.state.cache import PAGE_SIZE

__all__ = ["check_contract"]

_TOLERANCE = 1e-4


def check_contract(spec: ModelSpec, device: str | torch.device = "cpu") -> None:
    """Raise `AssertionError`, naming the broken promise, unless `spec` keeps them all in fp32."""
    if not __debug__:
        raise LongreachError("check_contract works by assertions; run Python without -O")
    model = random_model(spec).to(device)
    pin_choices(model, _TOLERANCE)
    for module in model.modules():
        if isinstance(module, Layer):
            module.register_forward_hook(_check_update)
    for check in _CHECKS:
        promise = check.__name__.replace("_", " ")
        try:
            check(model)
        except Exception as error:
            error.add_note(f'while checking that "{promise}", under the objective {spec.objective}')
            raise


def random_model(spec: ModelSpec, seed: int = 0) -> Model:
    """A model in which no weight is zero or one, and every layer has a visible effect."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = Model(spec)
        for weight in model.parameters():
            spread = 0.7 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
            weight.add_(spread * torch.randn_like(weight))
    return model


def assert_close(
    actual: Tensor, expected: Tensor, what: str, tolerance: float = _TOLERANCE
) -> None:
    """Equal within `tolerance`, relative to the norm of `expected`."""
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    actual, expected = (t.detach().cpu().double() for t in (actual, expected))
    assert actual.isfinite().all() and expected.isfinite().all(), f"{what}: holds NaN or infinity"
    error, size = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * size + 1e-30, f"{what}: relative error {error / size:.2e}"


def committed(state: State) -> dict[str, Tensor]:
    """A copy of everything that the state's sequences have committed."""
    return {
        f"{name} of sequence {row}": tensor.clone()
        for row, sequence in enumerate(state.sequences)
        for name, tensor in state.cache.read(sequence).items()
    }


def pin_choices(model: nn.Module, tolerance: float) -> None:
    """From now on, experts' scores within `tolerance` of a token's earlier ones take those values.

    Picking the k best is discontinuous. In about one pick of 100,000 the last winner and the first
    loser differ by less than fp32's rounding, and two correct paths would choose differently.
    """
    for layer in model.modules():
        if isinstance(layer, Experts):
            vars(layer)["scores"] = partial(_pinning(tolerance), layer)


def _pinning(tolerance: float) -> Callable[[Experts, Tensor], Tensor]:
    seen: list[Tensor] = []  # Copies of the model share this.

    def pinned(layer: Experts, x: Tensor) -> Tensor:
        scores = type(layer).scores(layer, x)
        rows = scores.detach().flatten(1).cpu().double()
        if seen:
            earlier = torch.cat(seen)
            distance, nearest = torch.cdist(rows, earlier).min(1)
            same = distance <= tolerance * rows.norm(dim=1)
            rows = earlier[nearest].where(same[:, None], rows)
        if len(rows):
            seen.append(rows)
        return rows.to(scores).view(scores.shape) + (scores - scores.detach())

    return pinned


def _check_update(layer: Layer, inputs: tuple[Tensor, Context], update: Tensor) -> None:
    x, context = inputs
    shape = tuple(update.shape) if isinstance(update, Tensor) else type(update).__name__
    assert shape in (x.shape, context.wanted(x).shape), (
        f"{type(layer).__name__}.forward returned {shape} for an input of {tuple(x.shape)}"
    )


def _ids(model: Model, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(model.spec.vocab_size, (batch, length), generator=generator)
    return ids.to(model.device)


def _blocks(model: Model, tokens: int) -> int:
    """`tokens`, rounded up to whole blocks."""
    return tokens + -tokens % model.spec.block_size


def _assert_same_state(actual: State, expected: State, what: str) -> None:
    assert actual.lengths == expected.lengths, f"{what}: lengths differ"
    wanted = committed(expected)
    for name, tensor in committed(actual).items():
        assert_close(tensor.cpu(), wanted[name].cpu(), f"{what}: {name}")


def counts_match_the_spec(model: Model) -> None:
    count = sum(weight.numel() for weight in model.parameters())
    declared = model.spec.parameter_count()
    assert count == declared, f"the model has {count} parameters, and its spec counts {declared}"
    state = model.new_state(2)
    model(_ids(model, 2, _blocks(model, 5)), state)
    held = sum(tensor.nbytes for tensor in committed(state).values())
    assert held == state.nbytes, f"the state holds {held} bytes, and reports {state.nbytes}"


@torch.no_grad()
def any_chunking_equals_one_pass(model: Model) -> None:
    sizes = [_blocks(model, size) for size in (1, 2, PAGE_SIZE, PAGE_SIZE, 1, 1)]
    ids = _ids(model, 2, sum(sizes))
    whole, chunked = model.new_state(2), model.new_state(2)
    expected = model(ids)
    assert_close(model(ids, whole), expected, "one cached pass against an uncached one")
    logits = torch.cat([model(chunk, chunked) for chunk in ids.split(sizes, dim=1)], dim=1)
    assert_close(logits, expected, "chunks against one pass")
    _assert_same_state(chunked, whole, "chunks against one pass")


@torch.no_grad()
def keeping_nothing_leaves_the_state(model: Model) -> None:
    start = _blocks(model, 9)
    ids, state = _ids(model, 2, start + 13), model.new_state(2)
    model(ids[:, :start], state)
    before = committed(state)
    assert_close(model(ids[:, start:], state, keep=0), model(ids)[:, start:], "logits at keep=0")
    for name, tensor in committed(state).items():
        assert torch.equal(tensor, before[name]), f"keep=0 changed {name}"


@torch.no_grad()
def partial_keep_equals_feeding_the_prefix(model: Model) -> None:
    start, keep = _blocks(model, 3), [_blocks(model, n) for n in (0, 2, 19)]
    ids = _ids(model, 3, start + keep[-1] + 5)
    partial, fed = model.new_state(3), model.new_state(3)
    model(ids[:, :start], partial)
    assert_close(
        model(ids[:, start:], partial, keep), model(ids)[:, start:], "logits, partial keep"
    )
    prefixes = torch.arange(ids.shape[1]) < start + torch.tensor(keep)[:, None]
    model(ids, fed, mask=prefixes)
    _assert_same_state(partial, fed, "partial keep against the prefix")
    more = _ids(model, 3, 4)
    assert_close(model(more, partial, keep=0), model(more, fed, keep=0), "after a partial keep")


@torch.no_grad()
def no_token_sees_a_later_block(model: Model) -> None:
    cut = _blocks(model, 21)
    ids = _ids(model, 2, cut + 20)
    changed = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % model.spec.vocab_size], dim=1)
    expected = model(ids)[:, :cut]
    assert_close(model(changed)[:, :cut], expected, "logits before changed tokens", 1e-5)
    assert_close(model(ids[:, :cut]), expected, "a prefix alone")


@torch.no_grad()
def neighbours_do_not_affect_each_other(model: Model) -> None:
    lengths = [1, 2, 63, 65]
    ids = _ids(model, 1, sum(lengths))
    documents = ids.split(lengths, dim=1)
    alone = torch.cat([model(document) for document in documents], dim=1)
    cu_seqlens = Sequences.of_lengths(lengths, ids.device).cu_seqlens
    assert_close(model(ids, cu_seqlens=cu_seqlens), alone, "packed documents against each alone")
    right = (torch.arange(65) < torch.tensor(lengths)[:, None]).to(ids.device)
    for side, mask in (("right", right), ("left", right.flip(1))):
        padded = ids.new_zeros(mask.shape).masked_scatter(mask, ids)
        cached = model(padded, model.new_state(4), keep=0, mask=mask)
        assert_close(cached[mask], alone[0], f"a batch padded on the {side} against each alone")


@torch.no_grad()
def wanted_rows_equal_the_full_pass(model: Model) -> None:
    start = _blocks(model, 20)
    ids, state = _ids(model, 2, start + _blocks(model, 7)), model.new_state(2)
    expected = model(ids)[:, -3:]
    assert_close(model(ids, last=3), expected, "the last rows")
    model(ids[:, :start], state, last=0)
    assert_close(model(ids[:, start:], state, last=3), expected, "the last rows, from the cache")


@torch.no_grad()
def a_noised_stream_sees_clean_blocks(model: Model) -> None:
    size = model.spec.block_size
    if model.spec.objective != "diffusion":
        return
    lengths = [size, 3 * size, 2 * size]
    clean, noised = _ids(model, 2, sum(lengths))
    step = Step.clean_and_noised(Sequences.of_lengths(lengths, model.device), len(clean), size)
    logits = model.network.logits(model.network(torch.cat([clean, noised]), step).hidden)
    expected = [
        model(torch.cat([clean[start:at], noised[at : at + size]])[None])[0, -size:]
        for start, end in step.sequences.spans()
        for at in range(start, end, size)
    ]
    assert_close(logits, torch.cat(expected), "two streams against one block at a time")


def everything_matches_float64(model: Model) -> None:
    exact = deepcopy(model).cpu().double()
    ids, cu_seqlens = _ids(model, 1, 75), torch.tensor([0, 5, 75])
    direction = torch.randn(75, model.spec.vocab_size, generator=torch.Generator().manual_seed(0))

    def run(model: Model) -> tuple[Tensor, tuple[Tensor, ...], State]:
        logits = model(ids, cu_seqlens=cu_seqlens)
        loss = (logits * direction.to(logits)).sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        state = model.new_state()
        model(_ids(model, 1, _blocks(model, 20)), state)
        return logits, gradients, state

    logits, gradients, state = run(model)
    with forced("reference"):
        exact_logits, exact_gradients, exact_state = run(exact)
    assert_close(logits, exact_logits, "logits against float64")
    _assert_same_state(state, exact_state, "the state against float64")
    names = dict(model.named_parameters())
    for name, actual, expected in zip(names, gradients, exact_gradients, strict=True):
        # A gradient that is zero but for rounding, such as a key bias's, has no relative error.
        if not (expected.norm() <= 1e-9 and actual.isfinite().all()):
            assert_close(actual, expected, f"the gradient of {name} against float64", 1e-3)


class _Adapted(nn.Module):
    """The same map in two parts, as after LoRA. As with peft's wrappers, `weight` is one part."""

    def __init__(self, whole: nn.Linear, generator: torch.Generator) -> None:
        super().__init__()
        change = torch.randn(whole.weight.shape, generator=generator) * whole.in_features**-0.5
        self.base, self.change = deepcopy(whole), nn.Parameter(change.to(whole.weight))
        self.base.weight.data -= self.change

    def __getattr__(self, name: str) -> Any:
        own = name in ("base", "change")
        return super().__getattr__(name) if own else getattr(self.base, name)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.change.T


def wrapped_projections_act_on_every_path(model: Model) -> None:
    adapted, generator = deepcopy(model), torch.Generator().manual_seed(0)
    wrappers = {
        name: _Adapted(module, generator)
        for name, module in adapted.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear) and is_plain(module)
    }
    for name, wrapper in wrappers.items():
        adapted.set_submodule(name, wrapper)
    start, size = _blocks(model, 5), model.spec.block_size
    ids = _ids(model, 2, start + 2 * size)
    expected, logits = model(ids), adapted(ids)
    logits.sum().backward()
    for name, wrapper in wrappers.items():
        bypassed = wrapper.change.grad is None and wrapper.base.weight.grad is not None
        assert not bypassed, f"{name} is never called, so an adapter would not act on its weight"
    assert_close(logits, expected, "one pass with every projection wrapped")
    state = adapted.new_state(2)
    cached = [adapted(ids[:, :start], state, last=1)]
    cached += [adapted(piece, state) for piece in ids[:, start:].split(size, dim=1)]
    assert_close(torch.cat(cached, 1), expected[:, start - 1 :], "cached, every projection wrapped")


# Simpler promises come first, so that the first failure is the most telling.
_CHECKS: tuple[Callable[[Model], None], ...] = (
    neighbours_do_not_affect_each_other,
    no_token_sees_a_later_block,
    counts_match_the_spec,
    any_chunking_equals_one_pass,
    keeping_nothing_leaves_the_state,
    partial_keep_equals_feeding_the_prefix,
    wanted_rows_equal_the_full_pass,
    a_noised_stream_sees_clean_blocks,
    wrapped_projections_act_on_every_path,
    everything_matches_float64,
)
