"""A saved model's config.json, and writing its folder so that a failure leaves what was there."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from filecmp import cmp as same_contents
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4

from longreach.errors import LongreachError
from longreach.source.folder import INDEX, WEIGHTS, Folder, Source
from longreach.spec.layer import as_stored
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record, dotted

if TYPE_CHECKING:
    from torch import Tensor

    from longreach.text import Tokenizer

MODEL_TYPE = "longreach"
FORMAT_VERSION = 1
QUANTIZED_VERSION = 2  # Only quantised models have it.
CONFIG = "config.json"
ADAPTERS = "adapters.json"
CONTEXT = "max_position_embeddings"
# The files that a loader reads. Any that a save does not write must go, or it would be read too.
_MODEL_FILES = (
    CONFIG,
    WEIGHTS,
    INDEX,
    ADAPTERS,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
)
_SHARDS = "model-?????-of-?????.safetensors"


class _Format(Record):
    """Checks `format_version` as the version of any stored record is checked."""

    version: Literal[1, 2] = 2
    quantization: Literal["int8"] | None = None


def native_config(
    spec: ModelSpec, quantization: str | None = None, context: int | None = None
) -> dict[str, Any]:
    """The type and the context have transformers' keys. Every version may state a context."""
    return {
        "model_type": MODEL_TYPE,
        "format_version": QUANTIZED_VERSION if quantization else FORMAT_VERSION,
        **({"quantization": quantization} if quantization else {}),
        **({CONTEXT: context} if context else {}),
        "spec": spec.model_dump(mode="json"),
    }


def stated_context(config: Mapping[str, Any]) -> int | None:
    """The longest context that a config.json, ours or not, says that its model suits."""
    text = config.get("text_config")
    stated = (text if isinstance(text, dict) else config).get(CONTEXT)
    return stated if type(stated) is int and stated > 0 else None


def stored_quantization(config: Mapping[str, Any], where: str) -> str | None:
    """How the weights beside a config.json are quantised, if it is ours and they are."""
    if config.get("model_type", MODEL_TYPE) != MODEL_TYPE or "format_version" not in config:
        return None
    keys = {"version": "format_version", "quantization": "quantization"}
    fields = {field: config.get(key) for field, key in keys.items()}
    stated = _Format.parse(fields, lambda place: f"{where}: {keys[str(place[0])]}")
    if (stated.version == QUANTIZED_VERSION) != bool(stated.quantization):
        raise LongreachError(
            f"{where}: a model has a quantization if and only if its format_version is "
            f"{QUANTIZED_VERSION}; if a later Longreach wrote this one, upgrade"
        )
    return stated.quantization


def read_quantization(source: Source) -> str | None:
    return stored_quantization(source.json(CONFIG, required=False), f"{source.label}/{CONFIG}")


def native_spec(config: Mapping[str, Any], where: str) -> ModelSpec:
    """The spec in a config.json. Its other keys are transformers' bookkeeping."""
    if "format_version" not in config:
        raise LongreachError(f"{where} has no format_version")
    stored_quantization(config, where)
    stored = as_stored(config.get("spec"))
    return ModelSpec.parse(stored, lambda place: f"{where}: {dotted(('spec', *place))}")


def write_model(
    folder: str | Path,
    spec: ModelSpec,
    weights: Mapping[str, "Tensor"],
    tokenizer: "Tokenizer",
    values: Iterable[tuple[str, "Tensor"]] | None = None,
    adapters: Record | None = None,
    quantization: str | None = None,
    context: int | None = None,
) -> None:
    """Save a model. An earlier save is replaced; any other file stays, or stops the save."""
    with staged(Path(folder)) as stage:
        write_json(stage / CONFIG, native_config(spec, quantization, context))
        if adapters:
            write_json(stage / ADAPTERS, adapters.model_dump())
        tokenizer.save(stage)
        write_tensors(stage / WEIGHTS, weights, values)


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")


def write_tensors(
    path: Path,
    tensors: Mapping[str, "Tensor"],
    values: Iterable[tuple[str, "Tensor"]] | None = None,
) -> None:
    """A safetensors file. With `values`, `tensors` gives only the shapes and types.

    The library's writer needs every tensor in memory at once, and this one a single tensor.
    """
    import torch

    header: dict[str, Any] = {}
    end = 0
    for name, like in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # To align.
        span = [end, end := end + like.numel() * like.itemsize]
        kind = "F" if like.is_floating_point() else "I" if like.dtype.is_signed else "U"
        named = {torch.bfloat16: "BF16", torch.bool: "BOOL", torch.complex64: "C64"}
        dtype = named.get(like.dtype, f"{kind}{8 * like.itemsize}")
        header[name] = {"dtype": dtype, "shape": list(like.shape), "data_offsets": span}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, value in tensors.items() if values is None else values:
            file.seek(8 + len(text) + header.pop(name)["data_offsets"][0])
            flat = value.detach().to("cpu", tensors[name].dtype).flatten().contiguous()
            file.write(flat.view(torch.uint8).numpy().data)
    if header:
        raise KeyError(f"no values for {', '.join(header)}")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files become `folder`'s once all are written and on disk."""
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise LongreachError(f"cannot save to {folder}: it is a file")
    fresh = not folder.exists()
    held = [name for name in _MODEL_FILES if (folder / name).exists()]
    held += sorted(path.name for path in folder.glob(_SHARDS))
    replacing = _holds_our_model(folder)
    stage = (folder.parent if fresh else folder) / f".saving-{uuid4().hex[:8]}"
    if not replacing and {CONFIG, WEIGHTS, INDEX}.intersection(held):
        raise _in_the_way(folder, held[0])
    try:
        stage.mkdir(parents=True)
        yield stage
        for path in stage.iterdir():
            flush(path)
        if fresh:
            stage.rename(folder)
        else:
            _move_in(stage, folder, held, replacing)
        flush(folder.parent if fresh else folder)
    except OSError as error:
        raise LongreachError(f"cannot save to {folder}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _move_in(stage: Path, folder: Path, held: list[str], replacing: bool) -> None:
    """New weights for the same model are one rename. Otherwise config.json is removed first and
    written last, so that a mixture of two models' files never loads."""
    written = {path.name for path in stage.iterdir()}
    changed = [
        name
        for name in sorted({*held, *written} - {WEIGHTS})
        if (folder / name).exists()
        and not (name in written and same_contents(stage / name, folder / name, shallow=False))
    ]
    if changed and not replacing:
        raise _in_the_way(folder, changed[0])
    if changed:
        for name in (CONFIG, *changed):
            (folder / name).unlink(missing_ok=True)
    for name in sorted(written, key=lambda name: name == CONFIG):
        (stage / name).replace(folder / name)


def _holds_our_model(folder: Path) -> bool:
    try:
        return Folder(folder).json(CONFIG).get("model_type") == MODEL_TYPE
    except (LongreachError, OSError):
        return False


def _in_the_way(folder: Path, name: str) -> LongreachError:
    return LongreachError(
        f"cannot save to {folder}: its {name} is not part of a Longreach model, and would be lost"
    )


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of entries, is on the disk."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
