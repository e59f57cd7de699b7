import gc
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from tests.interpreter import patch_language_once_per_launch

if not torch.cuda.is_available():
    # Read when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    patch_language_once_per_launch()

from longreach.cli import main
from longreach.ops.backend import forced

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker. More threads, here or in a test's child, would spin against it.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Spares every later collection of garbage a walk over all the imported libraries."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def kernel_device():
    """Where Triton kernels run: on the GPU, or without one in Triton's interpreter."""
    pytest.importorskip("triton")
    with forced("triton"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process; returns its `code`, `out` and `err`."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(params=["portable", "triton"])
def backend_device(request):
    """Runs a test once on the CPU's path and once on the Triton kernels."""
    triton = request.param == "triton"
    return request.getfixturevalue("kernel_device") if triton else torch.device("cpu")
