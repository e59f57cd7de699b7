"""Where a model's files are: a folder, or a repository on the Hugging Face hub. No torch."""

import re
from pathlib import Path

from longreach.errors import LongreachError
from longreach.source.folder import Folder, Source

__all__ = ["Source", "open_source"]

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?", re.ASCII)


def open_source(source: str | Path, revision: str | None = None) -> Source:
    """A folder if there is one, else a hub name or `name@revision`.

    A run folder stands for its `model` subfolder.
    """
    if not str(source):
        raise LongreachError("expected a folder or a hub name, got an empty string")
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise LongreachError(f"{source} is a folder, and only a hub name has a revision")
        return _local(path)
    if path.exists():
        raise LongreachError(f"{source} is a file; give the folder that holds the model")
    named = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if named is None:
        raise LongreachError(f"the folder {source} does not exist")
    if revision is not None and named["revision"] not in (None, revision):
        raise LongreachError(f"{source} names another revision than {revision!r}")

    from longreach.source.hub import Repository

    return Repository(named["name"], revision or named["revision"])


def _local(path: Path) -> Folder:
    if any(path.glob("*.safetensors")):
        return Folder(path)
    if (path / "model").is_dir():
        return Folder(path / "model")
    if (path / "run.json").is_file():
        raise LongreachError(f"the run {path} has saved no model yet; its first checkpoint will")
    return Folder(path)
