"""The public model, and loading one."""

from longreach.api.model import Model, load

__all__ = ["Model", "load"]
