import subprocess
import sys

import torch

from longreach.ops import backend


def test_importing_the_model_leaves_torchs_compiler_unimported():
    code = "import sys, longreach.api; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_compiler_takes_the_search_for_triton_as_a_constant(monkeypatch):
    def untraceable():
        torch._dynamo.graph_break()

    monkeypatch.setattr(backend, "triton_obstacle", untraceable)
    compiled = torch.compile(lambda x: x + backend._triton_runs(), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1)).item() == 1
