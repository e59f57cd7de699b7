"""The CPU's counterpart of a CUDA graph: record a function's operations once, and replay them.

Streaming a layer's weights evicts the interpreter from the caches, so the Python around a decoding
step can cost as much as its arithmetic. A replay calls the recorded loops and torch operations on
the recorded tensors, and skips the rest: modules, checks, views and allocations.

As with a graph, the function's control flow must not depend on what its tensors hold. One that
reads a value into Python is noticed while it is recorded, and is never replayed.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")

PATIENCE = 8  # Recording costs about as much as this many calls waste.
_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_LEAKS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}


class Recording(TorchDispatchMode):
    """The `calls` that repeat what was run under it, if it was `repeatable`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it means importing it, which would stall a stream of tokens for seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # Only the parts of a composite operation say what it depends on.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        call = partial(func, *args, **kwargs)
        result = call()
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = tree_leaves(result)
        if _steers_python(func, inputs, outputs):
            self.repeatable = False
        elif func._schema.is_mutable:
            self.calls.append(call)
        elif func.overloadpacket not in _ALLOCATIONS and not _are_views(outputs, inputs):
            self.calls.append(partial(_refresh, outputs, call))
        return result


class _Watch(TorchFunctionMode):
    """Notices the ways to a tensor's values that go around the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAKS:
            self._recording.repeatable = False
        return func(*args, **kwargs or {})


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Replayer(Generic[T]):
    """Replays a function of one tensor, once it has been called several times in a row.

    Calls with equal keys must do the same work on the same weights and caches. Only the latest
    key's recording is kept, and a replay's results last until the next call.
    """

    def __init__(self) -> None:
        self._key: Hashable = None
        self._repeats = 0
        self._recorded: tuple[Tensor, Recording, T] | None = None

    def __call__(self, key: Hashable, function: Callable[[Tensor], T], argument: Tensor) -> T:
        if key != self._key:
            self._key, self._repeats, self._recorded = key, 0, None
        self._repeats += 1
        if self._recorded is not None:
            held, recording, result = self._recorded
            held.copy_(argument)
            for call in recording.calls:
                call()
            return result
        if self._repeats != PATIENCE:
            return function(argument)
        held, recording = argument.clone(), Recording()
        token = current.set(recording)
        try:
            with _Watch(recording), recording:
                result = function(held)
        finally:
            current.reset(token)
        if recording.repeatable:
            self._recorded = held, recording, result
        return result


def _steers_python(func: Any, inputs: list[Tensor], outputs: list[Any]) -> bool:
    """Whether an operation hands Python a value or a shape that a replay could not follow, or
    takes a tensor from it."""
    if func is _aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    return (
        func is _aten.lift_fresh.default
        or any(tag in func.tags for tag in (torch.Tag.dynamic_output_shape, torch.Tag.inplace_view))
        or not all(isinstance(output, Tensor | None) for output in outputs)
    )


def _are_views(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return all(t is not None and t.untyped_storage().data_ptr() in storages for t in outputs)


def _refresh(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    result = call()
    results = [result] if isinstance(result, Tensor) else result
    for output, new in zip(outputs, results, strict=True):
        if output is not None:
            output.copy_(new)
