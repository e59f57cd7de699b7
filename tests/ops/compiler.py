"""Compiles launches for a GPU that need not be here, and prints their shared memory as JSON.

    python -m tests.ops.compiler sm_89 bfloat16 [PRESET [KERNEL ...]]

By default it takes every kernel of every preset and checkpoint shape. A named preset has one width.
This needs a process of its own, since the tests' kernels were defined for Triton's interpreter.
"""

import json
import re
import sys
from collections import defaultdict
from operator import ge

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from longreach.ops.gpu.cards import Card, pretending
from tests.ops.cards import CARDS
from tests.ops.launches import WIDTHS, all_specs, launches_of, preset_specs

# Constants that move addresses, and size no tile.
_ADDRESSING = re.compile("H|G|HEADS|GROUPS?|BLOCK|SPAN|WINDOW|INPUTS|OUTPUTS|.*STRIDE")


class Driver:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, card):
        self.target = GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def largest(launches):
    """Leaves out each launch whose sizes are all covered by another with the same types and warps,
    since that one needs at least as much shared memory."""
    kept = defaultdict(list)
    for launch in sorted(launches, key=lambda launch: -sum(_sizes(launch).values())):
        options, sizes = launch.options, _sizes(launch).values()
        types = map(_type, (*launch.arguments, *options.values()))
        alike = kept[launch.kernel.fn, options.get("num_warps"), *types]
        if not any(all(map(ge, other, sizes)) for other in alike):
            alike.append(sizes)
            yield launch


def _sizes(launch):
    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    constants = {name: value for name, value in named.items() if name.isupper()} | launch.options
    return {
        name: value
        for name, value in constants.items()
        if type(value) is int and not _ADDRESSING.fullmatch(name)
    }


def _type(value):
    if isinstance(value, tuple):
        return tuple(map(_type, value))
    if isinstance(value, TensorDescriptor):
        return value.base.dtype
    if isinstance(value, torch.Tensor):
        return value.dtype
    return type(value) if type(value) in (int, float) else value


def main(card_name, dtype_name, preset=None, *kernels):
    card = Card(*CARDS[card_name])
    triton.runtime.driver.set_active(Driver(card))
    triton.knobs.nvidia.disable_ptxas_opt = True  # Quicker, and shared memory is settled earlier.
    with pretending(card):
        specs = preset_specs([preset], WIDTHS[-1:]) if preset else all_specs()
        launches = largest(launches_of(specs, getattr(torch, dtype_name)))
    for launch in launches:
        if kernels and launch.kernel.fn.__name__ not in kernels:
            continue
        compiled = launch.kernel.run(*launch.arguments, grid=None, warmup=True, **launch.options)
        name = f"{launch.kernel.fn.__module__}.{launch.kernel.fn.__name__}"
        report = {"kernel": name, "sizes": _sizes(launch), "shared": compiled.metadata.shared}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
