"""Every kernel compiles for Ampere, Ada and Hopper, within their shared memory. Needs no GPU."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import longreach
from longreach.spec import ModelSpec
from tests.ops.cards import CARDS

triton = pytest.importorskip("triton")

from longreach.ops.gpu.cards import Card, pretending  # noqa: E402
from tests.ops.launches import CHECKPOINT_BLOCKS, DELTA_HEADS, launches_of, preset_specs  # noqa: E402


def jitted_functions():
    """Everything in the package that `triton.jit` decorates."""
    package = Path(longreach.__file__).parent
    for path in package.rglob("*.py"):
        if "triton.jit" in path.read_text():
            module = import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
            values = vars(module).values()
            yield from (v.fn for v in values if isinstance(v, triton.runtime.KernelInterface))


def functions_of(kernel):
    """A kernel and every jitted function that it calls."""
    named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
    called = [
        value
        for value in named
        if isinstance(value, triton.runtime.KernelInterface) and value != kernel
    ]
    return {kernel.fn}.union(*map(functions_of, called))


def printed_by(module, *arguments):
    child = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines()


def too_large(card, dtype, *sample):
    """The launches that need more shared memory than the card has."""
    reports = [json.loads(line) for line in printed_by("tests.ops.compiler", card, dtype, *sample)]
    assert any(report["shared"] for report in reports)
    return [report for report in reports if report["shared"] > CARDS[card][2]]


def test_the_sweep_reaches_every_kernel():
    specs = preset_specs(["sambay-da", "mamba2", "jamba", "cheems", "doge"], widths=[2560])
    specs = [*specs, *preset_specs(["transformer"], widths=[384])]
    specs.append(ModelSpec.parse({"width": 64, "vocab_size": 64, "blocks": CHECKPOINT_BLOCKS[-1:]}))
    with pretending(Card(*CARDS["sm_90"])):
        kernels = {launch.kernel for launch in launches_of(specs, torch.bfloat16)}
    missed = set(jitted_functions()).difference(*map(functions_of, kernels))
    assert sorted(f"{function.__module__}.{function.__name__}" for function in missed) == []


def test_attention_fits_the_smallest_card():
    assert too_large("sm_89", "bfloat16", "transformer", "outputs", "_attend") == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("card", CARDS)
def test_every_launch_fits(card, dtype):
    assert too_large(card, dtype) == []


def test_a_descriptor_from_unset_registers_is_found():
    from tests.ops.descriptors import unset_descriptors

    assembly = """
        /*0010*/ UMOV UR7, 0x80000020 ;
        /*0020*/ UIADD3 UR6, UP1, UR13, 0x40, URZ ;
        /*0030*/ HGMMA.64x32x16.F32.BF16 R40, R8, gdesc[UR4].tnspB, R40 ;"""
    assert unset_descriptors(assembly) == ["0030"]
    assert unset_descriptors("/*0000*/ UMOV UR13, 0x400 ;" + assembly) == []
    assert unset_descriptors("/*0000*/ ULDC.64 UR12, c[0x0][0x240] ;" + assembly) == ["0030"]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [*DELTA_HEADS, (16, 16, 128, 128), (4, 4, 32, 32)], ids=str)
def test_hopper_gets_the_delta_rules_descriptors_right(sizes):
    assert printed_by("tests.ops.descriptors", *map(str, sizes)) == []


def test_a_write_to_a_running_products_operand_is_found():
    from tests.ops.operands import overwritten_operands

    assembly = """
    .L_x_1:
        /*0010*/ LDS.U16 R89, [R20] ;
        /*0020*/ HGMMA.64x32x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0 ;
        /*0030*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
        /*0040*/ @!P0 BRA `(.L_x_1) ;"""
    assert overwritten_operands(assembly) == ["0010"]
    assert overwritten_operands(assembly.replace("0x1", "0x0")) == []


@pytest.mark.slow
def test_hopper_leaves_the_int8_products_operands_alone():
    assert printed_by("tests.ops.operands") == []
