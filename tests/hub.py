"""For tests that download a model."""

import pytest

from longreach import LongreachError
from longreach.source import open_source

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require(name, file):
    """Skips the test if the hub cannot be reached. Any other fault fails it."""
    try:
        open_source(name).path(file)
    except LongreachError as error:
        if "the hub cannot be reached" in str(error):
            pytest.skip(str(error))
        raise
