"""Normalisation, with the residual sum or the gate that comes before it."""

from longreach.ops.norm.reference import add_norm, rms_norm

__all__ = ["add_norm", "rms_norm"]
