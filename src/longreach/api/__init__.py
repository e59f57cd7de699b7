"""The public model, and loading one."""

from longreach.api.loading import load
from longreach.api.model import Model

__all__ = ["Model", "load"]
