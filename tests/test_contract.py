import pytest

from longreach.spec import preset_names
from longreach.spec.presets.registry import PRESETS
from longreach.testing import check_contract
from tests.models import micro_spec, without_repeats

CASES = [
    (name, objective)
    for name in preset_names()
    for objective in dict.fromkeys([PRESETS[name].settings().objective, "diffusion"])
]


@pytest.mark.parametrize(("name", "objective"), CASES)
def test_preset_keeps_the_contract(name, objective):
    check_contract(without_repeats(micro_spec(name, objective=objective)))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "objective"), CASES)
def test_preset_keeps_the_contract_on_a_gpu(name, objective):
    check_contract(micro_spec(name, objective=objective), "cuda")
