"""A repository on the Hugging Face hub, read through its client and that client's cache."""

import logging
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from longreach.errors import LongreachError
from longreach.source.folder import Folder, Source, Stored

_PATIENCE_SECONDS = 10


class Repository(Source):
    """One commit, so that a push during a download cannot mix two models."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.label = f"{name}@{revision}" if revision else name
        self._offline: Folder | None = None
        try:
            listing = hub.model_info(name, revision=revision, timeout=_PATIENCE_SECONDS)
        except errors.RevisionNotFoundError:
            raise LongreachError(f"{name} has no revision {revision!r} on the hub") from None
        except errors.HFValidationError:
            raise LongreachError(f"{name} is neither a folder nor a valid hub name") from None
        # Each version of the client has another HTTP library, and so other network errors.
        except Exception as error:
            self._offline = self._cached(revision, error)
            self.names = self._offline.names
        else:
            self._commit = listing.sha
            self.names = frozenset(file.rfilename for file in listing.siblings or ())
            if "config.json" in self.names:
                self._remember(revision)

    def path(self, name: str) -> Path:
        return self._offline.path(name) if self._offline else self._download(name, self._commit)

    def _remember(self, revision: str | None) -> None:
        """The cache learns which commit a branch is at only from a download by that branch."""
        self._download("config.json", revision)

    def _download(self, name: str, revision: str | None) -> Path:
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=revision))
        except errors.GatedRepoError:
            raise LongreachError(
                f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from None
        except Exception as error:
            raise LongreachError(
                f"cannot download {name} of {self.label}: {_first_line(error)}"
            ) from None

    def _cached(self, revision: str | None, error: Exception) -> Folder:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise LongreachError(
                f"{self.label} is not a folder, and the hub has no such model that you may read "
                f"(HTTP {status})"
            ) from None
        for name in ("config.json", "tokenizer.json"):
            found = hub.try_to_load_from_cache(self.name, name, revision=revision)
            if isinstance(found, str):
                if not isinstance(error, errors.OfflineModeIsEnabled):
                    logging.getLogger("longreach").warning(
                        "the hub cannot be reached; using the cached files of %s", self.label
                    )
                return Folder(Path(found).parent)
        raise LongreachError(
            f"{self.label} is not a folder or a cached model, and the hub cannot be reached: "
            f"{_first_line(error)}"
        ) from None

    def _header(self, shard: str) -> dict[str, Stored]:
        """A shard that is not here yet is asked only for its header."""
        if self._offline or hub.try_to_load_from_cache(self.name, shard, revision=self._commit):
            return super()._header(shard)
        try:
            header = hub.parse_safetensors_file_metadata(self.name, shard, revision=self._commit)
        # A mirror may not serve ranges. The download reports any other fault.
        except Exception:
            return super()._header(shard)
        return {name: Stored(shard, tuple(t.shape), t.dtype) for name, t in header.tensors.items()}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
