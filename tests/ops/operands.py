"""Compiles the int8 products for the H100, with no GPU, and prints the launches that hold a race.

    python -m tests.ops.operands

Hopper's products run in the background, and may read their left operand from registers. In a loop,
Triton 3.6 can write the next step's values to those too soon, which the machine code shows.
"""

import re
from itertools import product

import torch
import triton

from longreach.ops.gpu.cards import Card, pretending
from longreach.ops.linear.kernel_int8 import triton_rows_product
from tests.ops.cards import CARDS
from tests.ops.compiler import Driver
from tests.ops.descriptors import INSTRUCTION, disassembled, unset_descriptors
from tests.ops.launches import recording

COUNTS = 2, 32, 64, 128, 512  # of rows, one for each tile


def overwritten_operands(assembly):
    """The addresses of the instructions that write a register which a running product reads."""
    code = INSTRUCTION.findall(assembly)
    products = [at for at, (_, operation, _) in enumerate(code) if operation.startswith("HGMMA")]
    places = {label: len(INSTRUCTION.findall(assembly[:at])) for label, at in _labels(assembly)}
    found = set()
    for end, (_, operation, operands) in enumerate(code):
        start = places.get(operands.strip("`() "), end) if operation == "BRA" else end
        loop = code[start:end]
        if any(start <= at < end for at in products) and all(op != "EXIT" for _, op, _ in loop):
            found |= set(_early_writes(2 * loop))
    return sorted(found)


def _labels(assembly):
    return [(match[1], match.start()) for match in re.finditer(r"(\.L_\w+):", assembly)]


def _early_writes(code):
    running, group = [], set()
    for address, operation, operands in code:
        if operation.startswith("HGMMA"):
            if left := re.match(r"R\d+, R(\d+)", operands):
                group |= set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in operands:
                running, group = [*running, group], set()
        elif operation.startswith("WARPGROUP.DEPBAR"):
            running = running[max(0, len(running) - int(operands.split()[-1], 16)) :]
        elif (target := re.match(r"R(\d+)", operands)) and int(target[1]) in group.union(*running):
            yield address


def main():
    card = Card(*CARDS["sm_90"])
    triton.runtime.driver.set_active(Driver(card))
    with pretending(card), recording() as launches, torch.device("meta"):
        for dtype, count in product((torch.bfloat16, torch.float16, torch.float32), COUNTS):
            for shape in (2560, 5120), (20480, 2560), (2560, 2568), (4, 1024, 1536):
                values, offsets = torch.empty(shape, dtype=torch.int8), torch.empty(5).long()
                x = torch.empty(count * len(values) if shape[2:] else count, shape[-1], dtype=dtype)
                scale = x.new_empty(shape[:-1])
                triton_rows_product(x, values, scale, None, offsets if shape[2:] else None)
    for kernel, arguments, options in launches:
        compiled = kernel.run(*arguments, grid=None, warmup=True, **options)
        if overwritten_operands(assembly := disassembled(compiled)) or unset_descriptors(assembly):
            print(kernel.fn.__name__, arguments[0].dtype, options, flush=True)


if __name__ == "__main__":
    main()
