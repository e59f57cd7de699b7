"""One optimiser step.

    loss = Σ_ranks Σ_micro-batches Σ_targets the objective's loss  /  (all targets of the step)

The divisor is the step's, never a micro-batch's, so any split of a batch gives the same gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.adapters import FACTORS
from longreach.objectives import Batch, Loss, ModelInputs, Objective
from longreach.ops.backend import triton_obstacle
from longreach.state.step import Sequences
from longreach.train.config import Optimizer, System
from longreach.train.graphs import GraphedPasses, tree_map
from longreach.train.optimizers import Optimizers, freeze
from longreach.train.world import World, assign_shard, gathered, reshard, shard


class _Scorer(nn.Module):
    """The network with its loss, so that DDP and FSDP see the head's weight used in a forward."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, objective: Objective, inputs: ModelInputs) -> Loss:
        return objective.loss(self.network, inputs)


class Learner:
    """Takes over a network whose weights that learn are fp32. One without memory is then `fill`ed.

    `length` is that of a row. Compiled code and CUDA graphs take it for the longest document's.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        optimizer: Optimizer,
        system: System,
        world: World | None = None,
        length: int = 0,
    ) -> None:
        self._length = length
        self.network, self.objective = network, objective
        self.world = world = world or World(network.device)
        self._system, self._clip = system, optimizer.clip or float("inf")
        freeze(network, optimizer)
        for block in network.blocks if system.compile or system.recompute else ():
            block.forward = _training_forward(block.forward, system)
        self._scorer = self._synchronised = _Scorer(network)
        if world.distributed and system.parallel == "fsdp":
            shard(self._scorer, network.blocks, world)
        if network.device.type == "meta":
            _require_stored_buffers(network)
            network.to_empty(device=world.device)
        if world.distributed and system.parallel == "ddp":
            self._synchronised = DistributedDataParallel(  # type: ignore[assignment]
                self._scorer, gradient_as_bucket_view=True
            )
        self.graphs = None
        if replays(system, world):
            self.graphs = GraphedPasses(self._passes, world.device, length)
        self._optimizers = Optimizers(network, optimizer)
        self._parameters = list(network.parameters())

    def fill(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take this rank's share of each whole tensor."""
        held = self.network.state_dict()
        for name, whole in weights:
            assign_shard(held.pop(name), whole)
            self.world.watchdog.feed()
        if held:
            raise KeyError(f"no values for {', '.join(held)}")

    def weights(self) -> dict[str, Tensor]:
        """What a run stores of the network: all of it, or with adapters what is not frozen."""
        held = self.network.state_dict()
        if not any(name.endswith(FACTORS) for name in held):
            return held
        frozen = {name for name, w in self.network.named_parameters() if not w.requires_grad}
        return {name: tensor for name, tensor in held.items() if name not in frozen}

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the optimisers' state by name: the live tensors, not copies."""
        named = {f"weights/{name}": t for name, t in self.weights().items()}
        for name, weight in self.network.named_parameters():
            state = self._optimizers.state.get(weight, {})
            named |= {f"{key}/{name}": tensor for key, tensor in state.items()}
        return named

    def step(self, batches: Sequence[Batch | None], rate_factor: float = 1.0) -> dict[str, Tensor]:
        """Learn from this rank's micro-batches, at a share of the peak learning rate.

        Returns the step's loss, gradient norm and reports as device scalars, without waiting for
        them. `None` stands for a micro-batch in which only other ranks have rows.
        """
        figures = self.accumulate(batches)
        norm = nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self._optimizers.step(rate_factor)
        return figures | {"gradient_norm": gathered(norm)}

    def accumulate(self, batches: Sequence[Batch | None]) -> dict[str, Tensor]:
        """Set every gradient to that of the mean loss over all ranks' targets."""
        world = self.world
        self._optimizers.zero_grad(set_to_none=self.graphs is None)
        counts = [self.objective.target_count(batch) if batch else 0 for batch in batches]
        # Copies to the device may wait for it, so all come before the first micro-batch runs.
        place = torch.device("cpu") if self.graphs else world.device
        collated = [self._collate(self.objective, batch, place) for batch in batches]
        targets = world.sum(torch.full((), sum(counts), device=world.device)).clamp(min=1)
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=world.device))
        for index, (inputs, count) in enumerate(zip(collated, counts, strict=True)):
            with self._reducing(last=index == len(collated) - 1):
                own = torch.full((), count, device=world.device)
                parts = (self.graphs or self._passes)(inputs, own, targets)
            for name, value in parts.items():
                sums[name] += value
            world.watchdog.feed()
        means = world.sum(torch.stack(list(sums.values()))) / targets
        return dict(zip(sums, means, strict=True))

    def _passes(self, inputs: ModelInputs, count: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Add the gradients of `count` of the step's `targets`, and return their sums to report."""
        with self._autocast():
            loss = self._synchronised(self.objective, inputs)
        minimised, figures = loss.sums(count)
        # A process has one device, so autograd's thread for it would only add a hand-over.
        with torch.autograd.set_multithreading_enabled(False):
            # DDP and FSDP divide the sum of the ranks' gradients by their number.
            (minimised * self.world.size / targets).backward()
        return {name: value.detach() for name, value in figures.items()}

    @torch.no_grad()
    def losses(self, objective: Objective, batch: Batch | None) -> Tensor:
        """Each document's loss. All ranks must call this together."""
        inputs = self._collate(objective, batch, self.world.device)
        with self._autocast():
            terms = self._scorer(objective, inputs).terms
        reshard(self._scorer)
        self.world.watchdog.feed()
        return inputs.by_document(terms)[: len(batch.documents) if batch else 0]

    def _collate(
        self, objective: Objective, batch: Batch | None, device: torch.device
    ) -> ModelInputs:
        if batch is None:  # One that scores nothing, so that this rank joins every collective.
            ids = torch.zeros(self.network.spec.block_size + objective.overlap, dtype=torch.int64)
            batch = Batch([ids], [0], scored=[ids.bool()])
        inputs = objective.collate(batch, device)
        return _for_compiling(inputs, self._length) if self._system.compile else inputs

    def _autocast(self) -> AbstractContextManager[Any]:
        enabled = self._system.precision == "bf16"
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled=enabled)

    def _reducing(self, last: bool) -> AbstractContextManager[Any]:
        """DDP reduces once a step. FSDP reduces each time, which keeps gradients sharded."""
        if isinstance(self._synchronised, DistributedDataParallel) and not last:
            return self._synchronised.no_sync()
        return nullcontext()


def replays(system: System, world: World) -> bool:
    """Whether the passes come from CUDA graphs."""
    alone = not (world.distributed or system.compile or system.recompute)
    return bool(system.graphs) and alone and world.device.type == "cuda" and not triton_obstacle()


def _require_stored_buffers(network: Network) -> None:
    """What no state dict holds would stay as the uninitialised memory that `to_empty` gives."""
    if lost := dict(network.named_buffers()).keys() - network.state_dict().keys():
        raise LongreachError(f"the buffer {min(lost)} must be persistent, to keep its value")


def _training_forward(forward: Callable[..., Any], system: System) -> Callable[..., Any]:
    """A block's forward, compiled and recomputed as asked whenever it records gradients."""
    training = forward
    if system.compile:
        # All blocks share one function, which has a variant for each kind of block.
        settings = torch._dynamo.config.patch(recompile_limit=128, optimize_ddp=False)
        training = settings(torch.compile(training))
    if system.recompute:
        training = partial(checkpoint, training, use_reentrant=False)
    return lambda *arguments: (training if torch.is_grad_enabled() else forward)(*arguments)


def _for_compiling(inputs: ModelInputs, length: int) -> ModelInputs:
    """The same inputs, in a form that compiles once for any number and lengths of documents."""
    sequences = inputs.step.sequences
    if sequences.uniform:
        return inputs
    torch._dynamo.maybe_mark_dynamic(sequences.cu_seqlens, 0)
    steady = Sequences(sequences.cu_seqlens, max(sequences.longest, length))
    return tree_map(Sequences, lambda found: steady if found is sequences else found, inputs)
