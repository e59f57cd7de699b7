"""A checkpoint whose weights are a pickle. Only a user who asks for that gets one opened."""

from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.source.folder import PICKLE, Source, Stored

FLOAT_TYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Pickled(Source):
    """The `files`, with the tensors of their pytorch_model.bin."""

    def __init__(self, files: Source) -> None:
        self._files, self.label, self.names = files, files.label, files.names

    def path(self, name: str) -> Path:
        return self._files.path(name)

    @property
    def has_weights(self) -> bool:
        return True

    def get_tensor(self, name: str) -> Tensor:
        return self._contents[name].detach()

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        codes = {getattr(torch, name): code for code, name in FLOAT_TYPES.items()}
        return {
            name: Stored(PICKLE, tuple(tensor.shape), codes.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._contents.items()
        }

    @cached_property
    def _contents(self) -> dict[str, Tensor]:
        path, where = self.path(PICKLE), f"{self.label}/{PICKLE}"
        try:
            contents = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
        except UnpicklingError:
            raise LongreachError(f"{where} is damaged, or holds more than tensors") from None
        # A damaged pickle can raise nearly anything.
        except Exception as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise LongreachError(f"{where} is damaged: {reason}") from None
        if not isinstance(contents, dict) or not all(map(_is_named_tensor, contents.items())):
            raise LongreachError(f"{where} must hold tensors by name, and nothing else")
        return contents


def _is_named_tensor(item: tuple[object, object]) -> bool:
    name, value = item
    dense = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    return isinstance(name, str) and dense
