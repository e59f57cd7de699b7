"""The GPUs that the kernels must suit, and a mark that runs a test on the tiles of each."""

import pytest

KIB = 1024
# Compute capability, multiprocessors, and the shared memory that a program may use.
CARDS = {
    "sm_80": ((8, 0), 108, 163 * KIB),  # A100
    "sm_89": ((8, 9), 128, 99 * KIB),  # RTX 4090, and likewise the RTX 3090's sm_86
    "sm_90": ((9, 0), 132, 227 * KIB),  # H100
}

on_every_card = pytest.mark.usefixtures("tiles_of_each_card")
