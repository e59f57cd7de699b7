"""Runs models through every loop, and compiles each loop's code again for an ARM CPU.

This needs a process of its own, with numba set to a CPU without AVX-512 and to an empty cache.
"""

import gc
import re
from copy import deepcopy

import llvmlite.binding as llvm
import torch

from longreach.network.quantization import quantized
from longreach.ops.compiled.launching import Loop
from longreach.testing import assert_close, pin_choices
from tests.models import micro_model


def run(model):
    ids = torch.arange(20)[None]
    model.generate("ab", max_tokens=2, top_k=3, top_p=0.9)
    pin_choices(model, 0.1)
    exact, state = deepcopy(model).double()(ids), model.new_state()
    logits = torch.cat([model(piece, state) for piece in ids.split([17, 2, 1], dim=1)], dim=1)
    assert_close(logits, exact, model.spec.name, 1e-4 if model.dtype == torch.float32 else 0.1)


def main():
    for name in "sambay", "transformer", "jamba", "cheems", "gated-deltanet":
        micro_model(name).loss(torch.arange(20)[None]).backward()
        for dtype in torch.float32, torch.bfloat16:
            run(micro_model(name).to(dtype))
        quantized((model := micro_model(name)).network)
        run(model)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1")
    for loop in (found for found in gc.get_objects() if type(found) is Loop):
        assert loop._compiled, f"{loop._task} never ran"
        for compiled in loop._compiled.values():
            assert "zmm" not in compiled._library.get_asm_str()
            code = re.sub(r"^target .*$", "", compiled.inspect_llvm(), flags=re.MULTILINE)
            assert "llvm.x86" not in code
            assert re.search(r"\bv\d+\.4s|\bq\d+,", arm.emit_assembly(llvm.parse_assembly(code)))


if __name__ == "__main__":
    main()
