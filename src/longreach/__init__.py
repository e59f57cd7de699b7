"""Train, compare and serve language models whose memory barely grows with context."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longreach import ops
    from longreach.api import Model, load
    from longreach.engine import Sampling
    from longreach.errors import LongreachError
    from longreach.evals.compare import compare
    from longreach.evals.perplexity import perplexity
    from longreach.spec import ModelSpec, architecture, preset
    from longreach.state import State

__version__ = "0.1.0"
__all__ = [
    "LongreachError",
    "Model",
    "ModelSpec",
    "Sampling",
    "State",
    "architecture",
    "compare",
    "load",
    "ops",
    "perplexity",
    "preset",
]

# Names resolve on first use, so that `--help` and `inspect` never wait for torch.
_HOMES = {
    "LongreachError": "errors",
    "Model": "api",
    "Sampling": "engine",
    "ModelSpec": "spec",
    "State": "state",
    "architecture": "spec",
    "compare": "evals.compare",
    "load": "api",
    "perplexity": "evals.perplexity",
    "preset": "spec",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("longreach.ops")
    if name in _HOMES:
        return getattr(import_module(f"longreach.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'longreach' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
