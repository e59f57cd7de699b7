"""Tensor operations. Each has a folder with a reference, fast paths, and one function that picks.

The rest is what the operations share:

    backend     chooses between Triton kernels, portable code and the references
    operators   gives a kernel its gradient, and shows it to `torch.compile`
    recurrence  builds caching and block diffusion from any scan
    gpu         launches Triton kernels, and sizes their tiles
    compiled    runs numba's loops on a CPU
    cuda_graphs captures a step, for the engine and the trainer
    product     trains a linear map on a GPU
    placement   finds devices and types by name
"""

from longreach.ops.scans.batched import gated_delta_rule, selective_scan, ssd

__all__ = ["gated_delta_rule", "selective_scan", "ssd"]
