"""The model from which each stage starts, and the measurements that place its layers."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from longreach.api import Model, load
from longreach.convert import probes
from longreach.convert.config import ConvertConfig
from longreach.convert.layouts import Doge, SambaY, attention_layers
from longreach.convert.text import Rows
from longreach.convert.weights import Inheritance, NamedTensors, denoiser_weights
from longreach.network import Network
from longreach.spec.model import ModelSpec
from longreach.train.initial import without_memory

Student = tuple[ModelSpec, NamedTensors]

_PROBE_ROWS = {"cuda": 8, "cpu": 1}


class Students:
    """Each method takes the `latest` model: the last stage's, or else the teacher.

    `chosen` gains the lists of layers that are measured on the way.
    """

    def __init__(
        self, config: ConvertConfig, teacher: ModelSpec, chosen: Mapping[str, tuple[int, ...]],
        rows: Rows, on_device: Callable[[str], Model],
    ) -> None:  # fmt: skip
        self._config, self._spec, self._rows, self._on_device = config, teacher, rows, on_device
        self._source, self.chosen = str(config.teacher.model), dict(chosen)

    def to_align(self, latest: str) -> Student:
        """If `attention` is still to be measured, no layer has it yet."""
        spec = self._spec
        distances = probes.attention_distances(self._teacher, attention_layers(spec), self._text[0])
        inheritance = Inheritance(_on_host(latest), distances)
        if self._layout.unmeasured(spec) & {"caches", "readers"}:
            self._place_caches(self._layout, inheritance)
        layout = self._layout
        if "attention" in layout.unmeasured(spec):
            layout = layout.replace(attention=())
        student = layout.student(spec)
        return student, inheritance.weights(student)

    def to_distil(self, latest: str) -> Student:
        layout, spec, gates = self._layout, self._spec, {}
        if isinstance(layout, Doge) and self._config.steps:
            layers, far = layout.mixers(spec), layout.keep_recent
            gates = probes.far_attention_fits(self._teacher, layers, self._text[0], far)
        inheritance = Inheritance(_on_host(self._source), gates=gates)
        if "attention" in layout.unmeasured(spec):
            mixers = {i: inheritance.mixer(spec, i, m) for i, m in layout.restorable(spec).items()}
            aligned, count = self._on_device(latest).network, len(layout.kept(spec))
            best = probes.best_to_restore(aligned, self._teacher, mixers, count, self._text[0])
            self.chosen["attention"] = tuple(best)
        student, earlier = self._layout.student(spec), latest != self._source
        return student, inheritance.weights(student, _on_host(latest) if earlier else None)

    def to_denoise(self, latest: str) -> Student:
        earlier = _on_host(latest)
        student = self._layout.denoiser(earlier.spec)
        return student, denoiser_weights(earlier, without_memory(student).state_dict())

    def _place_caches(self, layout: SambaY, inheritance: Inheritance) -> None:
        """The caches and their readers go to the layers in which the teacher retrieves."""
        spec, (rows, repeated) = self._spec, self._text
        narrow = layout.replace(window=min(layout.window, max(rows.shape[1] // 8, 1)))
        listed = isinstance(layout.caches, tuple)
        places = layout.owners(spec)[:1] if listed else layout.exporters(spec)
        windows = {
            index: inheritance.mixer(spec, index, narrow.windowed(layer))
            for index, layer in attention_layers(spec).items()
            if index >= places[0]
        }
        losses = probes.retrieval_losses(self._teacher, windows, rows, repeated)
        ranked = sorted(losses, key=losses.__getitem__, reverse=True)
        if not listed:
            first = next(index for index in ranked if index in places)
            others = [index for index in ranked if index != first][: layout.cache_count(spec) - 1]
            self.chosen["caches"] = tuple(sorted([first, *others]))
        exporter, *readers = owners = self._layout.owners(spec)
        readers += (index for index in ranked if index > exporter and index not in owners)
        if not isinstance(layout.readers, tuple):
            self.chosen["readers"] = tuple(sorted(readers[: len(self._layout.reading(spec))]))

    @property
    def _layout(self) -> Any:
        return self._config.layout.replace(**self.chosen)

    @cached_property
    def _teacher(self) -> Network:
        return self._on_device(self._source).network

    @cached_property
    def _text(self) -> tuple[Tensor, Tensor]:
        return self._rows.recalling(_PROBE_ROWS[self._teacher.device.type], self._config.shape[1])


def _on_host(source: str) -> Network:
    return load(source, dtype="float32").network
