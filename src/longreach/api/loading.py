"""Opens a saved model."""

from pathlib import Path

import torch

from longreach.api.model import Model
from longreach.checkpoint import read_model


def load(
    source: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype | None = None
) -> Model:
    """The model in a folder, on `device`, in `dtype` or the type that it was saved in."""
    return Model(*read_model(Path(source), torch.device(device), dtype))
