"""Runs the user's own Python files, which register layers. Only the user ever names one."""

import shlex
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from traceback import extract_tb

import typer

from longreach.errors import LongreachError


def load_plugin(path: Path) -> None:
    """Import the file at `path`, unless this process already has."""
    if not path.is_file():
        raise LongreachError(f"the plugin {path} is not a file")
    name, origin = f"longreach_plugin_{path.stem.replace('.', '_')}", str(path.resolve())
    if name in sys.modules:
        if sys.modules[name].__file__ != origin:
            raise LongreachError(f"two plugins are named {path.name}; rename one")
        return
    loader = SourceFileLoader(name, origin)
    module_spec = spec_from_loader(name, loader)
    assert module_spec is not None
    sys.modules[name] = module = module_from_spec(module_spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [f":{f.lineno}" for f in extract_tb(error.__traceback__) if f.filename == origin]
        where = f"{path}{lines[-1] if lines else ''}"
        raise LongreachError(f"{where}: {type(error).__name__}: {error}") from None


def load_plugins(paths: Iterable[str | Path]) -> None:
    for path in paths:
        load_plugin(Path(path))


def plugin_paths(context: typer.Context) -> list[str]:
    return [str(path) for path in context.find_root().params.get("plugins") or []]


def command_line(context: typer.Context, *arguments: object) -> str:
    """A command to suggest, with the plugins that this one was given."""
    plugins = [word for path in plugin_paths(context) for word in ("--plugin", path)]
    return shlex.join(["longreach", *plugins, *map(str, arguments)])
