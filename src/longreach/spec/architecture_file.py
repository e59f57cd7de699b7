"""An architecture by a preset's name, or from a YAML file (docs/custom-architectures.md).

The file is a `ModelSpec` with three conveniences: blocks named under `define`, `repeat`, and
dimensions that may be left out. Without a `width` it is a preset, to be drawn at any size.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from longreach.errors import LongreachError, unknown
from longreach.spec.document import Listing, Section, locate, read_document
from longreach.spec.layer import FeedForwardSpec, LayerSpec, MixerSpec, RecurrentSpec
from longreach.spec.model import BlockSpec, ModelSpec, Parallel
from longreach.spec.presets import preset
from longreach.spec.presets.registry import Preset, sized
from longreach.spec.presets.shape import Settings, Shape
from longreach.spec.schema import MisplacedError, Place

MOST_BLOCKS = 4096


def is_architecture_file(source: str | Path) -> bool:
    return Path(source).suffix.lower() in (".yaml", ".yml")


def architecture(
    source: str | Path, /, size: str | int | None = None, **settings: Any
) -> ModelSpec:
    """The spec of a preset or of a YAML file, with `size` and `settings` as `preset` takes them."""
    if not is_architecture_file(source):
        return preset(str(source), size, **settings)
    chosen = {key: value for key, value in settings.items() if value is not None}
    return _read(Path(source).expanduser(), size, chosen)


def _read(path: Path, size: str | int | None, chosen: dict[str, Any]) -> ModelSpec:
    """The spec in the file at `path`. The `chosen` settings win over the file's."""
    document = read_document(path)
    try:
        ModelSpec.refuse_newer(document)
        blocks = _Expansion(document).blocks()
    except MisplacedError as error:
        raise LongreachError(f"{locate(path, document, error.place)}: {error}") from None
    if chosen.get("depth"):
        raise LongreachError(f"{path} lists its blocks, so depth cannot be set")
    settings = _settings(path, document, chosen)
    if size is not None and settings.width:
        raise LongreachError(
            f"{path} has a fixed width, so it cannot take a size; drop one of them"
        )
    draw = partial(_draw, path, document, blocks)
    if settings.width:
        return draw(Shape(path.stem, settings, settings.width, len(blocks)))
    own = Preset(path.stem, draw, min_depth=len(blocks), max_depth=len(blocks))
    return sized(own, settings, own.default_size if size is None else size)


def _settings(path: Path, document: Section, chosen: dict[str, Any]) -> Settings:
    """The user's settings, laid over those that the file states."""
    header = {key: document[key] for key in document.keys() & Settings.model_fields}
    stated, asked = Settings.parse(header, partial(locate, path, document)), Settings.parse(chosen)
    merged = stated.model_dump(exclude_unset=True)
    if chosen.get("objective") == "ar":
        merged.pop("block_size", None)
    merged |= asked.model_dump(exclude_unset=True)
    if stated.parameterization and asked.parameterization:
        merged["parameterization"] = stated.parameterization.replace(**merged["parameterization"])
    return Settings.parse(merged)


class _Expansion:
    """Turns a file's `blocks` into a flat list, free of names and repeats."""

    def __init__(self, document: Section) -> None:
        known = [*ModelSpec.model_fields, "define"]
        for key in document:
            if key not in known:
                _refuse([str(key)], unknown("key", key, known))
        self.document = document
        self.named = document.get("define", Section())
        if not isinstance(self.named, Section):
            _refuse(["define"], "must map names to blocks")

    def blocks(self) -> Listing:
        flat = Listing()
        for block in self._group(self.document.get("blocks"), ("blocks",), ()):
            if len(flat) == MOST_BLOCKS:
                _refuse(["blocks"], f"there are more than {MOST_BLOCKS} blocks")
            flat.lines[len(flat)] = block.line
            flat.append(block)
        return flat

    def _group(self, items: object, place: Place, inside: Place) -> Iterator[Section]:
        if not isinstance(items, list) or not items:
            _refuse(place, "must be a list of at least one block")
        for index, item in enumerate(items):
            yield from self._item(item, (*place, index), inside)

    def _item(self, item: object, place: Place, inside: Place) -> Iterator[Section]:
        """The blocks that one entry stands for. `inside` holds the names being expanded."""
        if isinstance(item, str):
            if item not in self.named:
                names = [str(name) for name in self.named]
                _refuse(
                    place, unknown("block", item, names) if names else f"{item!r} is not defined"
                )
            if item in inside:
                _refuse(place, f"{item!r} is defined in terms of itself")
            yield from self._item(self.named[item], ("define", item), (*inside, item))
        elif isinstance(item, list):
            yield from self._group(item, place, inside)
        elif isinstance(item, Section):
            yield from self._mapping(item, place, inside)
        else:
            _refuse(place, f"must be a block or a block's name, got {item!r}")

    def _mapping(self, item: Section, place: Place, inside: Place) -> Iterator[Section]:
        known = ["repeat", *(["blocks"] if "blocks" in item else ["use", *BlockSpec.model_fields])]
        for key in item:
            if key not in known:
                _refuse((*place, str(key)), unknown("key", key, {*known, "blocks"} - {key}))
        times = item.get("repeat", 1)
        if type(times) is not int or times < 1:
            _refuse((*place, "repeat"), f"must be a whole number of at least 1, got {times!r}")
        for _ in range(times):
            if "blocks" in item:
                yield from self._group(item["blocks"], (*place, "blocks"), inside)
            elif "use" in item:
                for base in self._item(item["use"], (*place, "use"), inside):
                    yield _amended(base, item)
            else:
                yield _amended(Section(item.line), item)


def _refuse(place: Place, message: object) -> NoReturn:
    raise MisplacedError(place, message)


def _layer(entry: Any, line: int | None) -> Any:
    """A layer may be written as its kind alone."""
    return Section(line).overlaid({"kind": entry}) if isinstance(entry, str) else entry


def _amended(base: Section, item: Section) -> Section:
    """`base` with the layers of `item`. One that names no other kind changes only its own keys."""
    block = base.overlaid({})
    for role in filter(item.__contains__, BlockSpec.model_fields):
        layer, old = _layer(item[role], item.lines[role]), base.get(role)
        if isinstance(layer, Section) and isinstance(old, Section):
            same_kind = layer.get("kind", old.get("kind")) == old.get("kind")
            layer = old.overlaid(layer) if same_kind else layer
        block.put(role, layer, item.lines[role])
    return block


def _draw(path: Path, document: Section, blocks: Listing, shape: Shape) -> ModelSpec:
    exporter_heads: dict[str, object] = {}

    def complete(layer: Any, base: type[LayerSpec], alone: bool) -> Any:
        if not isinstance(layer, Section):
            return layer
        spec, listed = base.named_by(layer), layer.get("mixers")
        if spec is Parallel and isinstance(listed, Listing):
            mixers = Listing()
            mixers.lines = listed.lines
            mixers += [complete(_layer(mixer, None), base, alone) for mixer in listed]
            return layer.overlaid({"mixers": mixers})
        if spec in base.kinds.values():
            standard = _standard(layer, shape, exporter_heads, alone)
        else:  # A user's own kind gets only its directions.
            recurs = spec is not None and issubclass(spec, RecurrentSpec)
            standard = {"bidirectional": shape.block_size > 1} if recurs else {}
        layer = _completed(layer, standard, shape)
        if "export_kv" in layer:
            exporter_heads[str(layer["export_kv"])] = layer.get("heads")
        return layer

    drawn = Listing()
    drawn.lines = blocks.lines
    for block in blocks:
        drawn.append(block.overlaid({}))
        for role, layer in block.items():
            base = FeedForwardSpec if role == "ffn" else MixerSpec
            drawn[-1][role] = complete(layer, base, alone=not block.get("ffn"))
    own = {key: document[key] for key in document.keys() - {"define", *Settings.model_fields}}
    expanded = document.overlaid({})
    expanded["blocks"] = drawn
    where = partial(locate, path, expanded)
    return ModelSpec.parse(shape.fields() | own | {"blocks": drawn}, where)


def _standard(
    layer: Section, s: Shape, exporter_heads: dict[str, object], alone: bool
) -> dict[str, Any]:
    """The keys that the presets would give a built-in `layer`.

    A Mamba that is `alone` in its block has no MLP to stretch, so it stretches to meet a size.
    """
    inner = s.stretched(2) if alone else None
    heads, per_head = layer.get("heads"), {}
    if type(heads) is int and heads > 0:
        per_head = {"kv_heads": heads, "head_dim": 8 * max(1, s.width // (8 * heads))}
    keep_own = bool(layer.get("keep_window")) and s.settings.objective == "diffusion"
    standard: dict[str, Callable[[], Any]] = {
        "attention": lambda: s.attention(**per_head),
        "cross-attention": lambda: {"heads": exporter_heads.get(str(layer.get("kv")), s.heads)},
        "dynamic-mask": lambda: dict(s.dynamic_mask(keep_own=keep_own)) | per_head,
        "mamba": lambda: s.mamba(inner),
        "mamba2": lambda: s.mamba2(inner),
        "rotary-ssd": s.rotary_ssd,
        "gated-deltanet": lambda: s.gated_deltanet(**_deltanet_heads(layer)),
        "mlp": s.mlp,
        "gated-conv": lambda: {"inner": s.width, "bidirectional": s.block_size > 1},
        "cdmoe": s.cross_domain_experts,
        "peer": s.peer,
        "routed": s.routed_experts,
    }
    return dict(standard.get(layer["kind"], dict)())


def _deltanet_heads(layer: Section) -> dict[str, int]:
    """Where only one kind of head is counted, the other is as many."""
    count = layer.get("heads", layer.get("key_heads"))
    return {"heads": count, "key_heads": count} if type(count) is int and count > 0 else {}


def _completed(layer: Section, standard: dict[str, Any], s: Shape) -> Section:
    """`layer` laid over its `standard` keys, with the user's settings laid over both."""
    complete = Section(layer.line).overlaid(standard).overlaid(layer)
    for key in ("window", "keep_window"):
        if complete.get(key) and s.settings.window:
            complete[key] = s.settings.window
    rope = complete["rope"] if "rope" in standard else None
    if isinstance(rope, bool):
        complete["rope"] = s.rope if rope else None
    elif isinstance(rope, Section):
        names = {"rope_base": "base", "ntk_factor": "ntk_factor"}
        chosen = names.keys() & s.settings.model_fields_set
        complete["rope"] = rope.overlaid({names[key]: getattr(s.settings, key) for key in chosen})
    return complete
