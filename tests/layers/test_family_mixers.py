"""The mixers that only other libraries' checkpoints use."""

import pytest

from longreach.spec import GatedConvolution, Mamba, Mamba2, ModelSpec
from longreach.testing import check_contract

_MAMBA2 = Mamba2(heads=2, head_dim=8, state=4, groups=2)
MIXERS = [
    GatedConvolution(inner=12, bias=True),
    _MAMBA2.replace(norm=None, out_bias=True),
    _MAMBA2.replace(norm="before_gate"),
    Mamba(inner=16, rank=2, state=4, inner_norms=True, inner_gains=False, inner_eps=0.1),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("block_size", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_they_keep_the_contract(block_size, device):
    blocks = [{"mixer": mixer.replace(bidirectional=block_size > 1)} for mixer in MIXERS]
    objective = {"objective": "diffusion", "block_size": block_size} if block_size > 1 else {}
    check_contract(ModelSpec(vocab_size=40, width=16, blocks=blocks, **objective), device)
