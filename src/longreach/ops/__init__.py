"""Tensor operations. Each folder has a reference, fast paths, and one function that picks."""

from longreach.ops.scans import selective_scan, ssd

__all__ = ["selective_scan", "ssd"]
