import pytest

from longreach.spec import preset_names
from longreach.spec.presets.registry import PRESETS
from longreach.testing import check_contract
from tests.models import micro_spec

CASES = [
    (name, objective)
    for name in preset_names()
    for objective in dict.fromkeys([PRESETS[name].settings().objective, "diffusion"])
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "objective"), CASES)
def test_preset_keeps_the_contract(name, objective, device):
    check_contract(micro_spec(name, objective=objective), device)
