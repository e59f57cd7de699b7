"""Which weights a state was computed with. Under any others it would give wrong results."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

_SAMPLES = 64


class Weights:
    """Named tensors as they were when this was made. Their bytes are read only on demand."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)
        self._stamp = _stamp(tensors)

    def are(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether these are the very tensors, not written to since."""
        return _stamp(tensors) == self._stamp

    def equal(self, current: "Weights") -> bool:
        if self._stamp == current._stamp:
            return True
        own = self.digest()
        return own is not None and own == current.digest()

    def digest(self) -> str | None:
        """A hash of every name and value; None if the tensors have changed."""
        return digest(self._tensors) if self.are(self._tensors) else None


def digest(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(_bytes(tensors[name]))
    return hasher.hexdigest()


@torch.no_grad()
def _stamp(tensors: Mapping[str, Tensor]) -> object:
    """Each tensor's address and version, and a sample of its values.

    Fused optimisers and writes through `.data` keep the version, but show in the sample.
    """
    held = tensors.values()
    sample = torch.cat([t.flatten()[:: t.numel() // _SAMPLES | 1] for t in held])
    versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in held]
    return versions, None if sample.is_meta else bytes(_bytes(sample))


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().flatten().cpu().view(torch.uint8).numpy().data
