"""The SambaY paper's Gated DeltaNet against its equations. transformers checks Qwen's form."""

import pytest
import torch
from torch.nn import functional as F

from longreach import LongreachError, architecture
from longreach.layers import Context
from longreach.state import Sequences, Step
from longreach.testing import assert_close
from tests.models import micro_model


def test_the_papers_form_gates_first_and_exports_the_raw_read_out():
    model = micro_model("gdny").double()
    layer, spec = model.network.blocks[4].mixer, model.spec.blocks[4].mixer
    scan, K, V, u = layer.scans[0], spec.key_dim, spec.value_dim, torch.randn(9, 32).double()
    r, z, b, a = layer.in_proj(u).split([2 * K + V, V, 1, 1], 1)
    r = F.conv1d(F.pad(r.T, (3, 0)), scan.conv.weight[:, None], groups=2 * K + V).T
    q, k, v = F.silu(r).split([K, K, V], 1)
    q, k = (t / (t.square().sum(1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    decay, beta = torch.exp(-scan.A_log.exp() * F.softplus(a + scan.dt_bias)), 2 * b.sigmoid()
    S, rows = u.new_zeros(V, K), []
    for t in range(9):
        S = decay[t] * S @ (torch.eye(K) - beta[t] * k[t].outer(k[t])) + beta[t] * v[t].outer(k[t])
        rows.append(S @ q[t] / K**0.5)
    memory, context = torch.stack(rows), Context(Step.whole(Sequences.equal(1, 9, u.device), 9))
    expected = layer.out_proj(F.rms_norm(memory * F.silu(z), (V,), scan.norm.weight, 1e-5))
    assert_close(layer(u, context), expected, "the output", 1e-12)
    assert_close(context.shared["memory"], memory, "the memory", 1e-12)


def test_a_file_may_count_either_kind_of_head(tmp_path):
    def heads(keys):
        path = tmp_path / "delta.yaml"
        path.write_text(f"width: 64\nblocks:\n- mixer: {{kind: gated-deltanet, {keys}}}")
        mixer = architecture(path).blocks[0].mixer
        return mixer.heads, mixer.key_heads

    assert [heads(keys) for keys in ("", "heads: 5", "key_heads: 2")] == [(6, 3), (5, 5), (2, 2)]
    with pytest.raises(LongreachError, match="5 value heads do not split over 2 key heads"):
        heads("heads: 5, key_heads: 2")
