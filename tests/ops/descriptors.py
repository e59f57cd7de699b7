"""Compiles the delta rule for the H100, with no GPU, and prints the launches that are miscompiled.

    python -m tests.ops.descriptors KEY_HEADS VALUE_HEADS KEY_DIM VALUE_DIM

Hopper's products find their tiles through descriptors in uniform registers. The ptxas 12.8 in
Triton 3.6 can build one from registers that nothing wrote, or that still hold a pointer or a
program's number, which the machine code shows.
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton

from longreach.ops.gpu.cards import Card, pretending
from tests.ops.cards import CARDS
from tests.ops.compiler import Driver
from tests.ops.launches import delta_launches

INSTRUCTION = re.compile(r"/\*(\w+)\*/\s+(?:@\S+ )?(\S+) ([^;]*);")
_FOREIGN = re.compile(r"c\[0x0\]|SR_CTAID")  # A kernel's arguments, and its place in the grid.


def unset_descriptors(assembly):
    """The addresses of the products whose descriptors come from registers not set for them."""
    known, found = set(), []
    for address, operation, operands in INSTRUCTION.findall(assembly):
        first, *others = [int(n) for n in re.findall(r"UR(\d+)", operands)] or [-1]
        if operation.startswith("HGMMA"):
            both_shared = "gdesc" in operands.split(",")[1]
            if not known.issuperset(range(first if both_shared else first + 2, first + 4)):
                found.append(address)
        elif re.match(r"(U?P\w, )?UR\d", operands):
            width = 2 if ".64" in operation or "WIDE" in operation else 1
            written = set(range(first, first + width))
            sound = known.issuperset(others) and not _FOREIGN.search(operands)
            known = known | written if sound else known - written
    return found


def disassembled(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main(*sizes):
    card = Card(*CARDS["sm_90"])
    triton.runtime.driver.set_active(Driver(card))
    with pretending(card):
        launches = delta_launches(tuple(map(int, sizes)), torch.bfloat16)
    for kernel, arguments, options in launches:
        compiled = kernel.run(*arguments, grid=None, warmup=True, **options)
        if unset_descriptors(disassembled(compiled)):
            print(kernel.fn.__name__, options, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
