"""Random inputs for the gated delta rule, and their comparison with the float64 recurrence."""

import torch
from torch.nn import functional as F

from longreach.ops.scans.delta import DeltaRule
from longreach.state import Sequences
from tests.ops.scan_cases import TOLERANCE, assert_matches_float64


def delta_inputs(lengths, key_heads=1, heads=2, key_dim=16, value_dim=16):
    """Decays are slow, so that a state outlives its chunk, and β reaches 2."""
    tokens = sum(lengths)
    return {
        "q": torch.randn(tokens, key_heads, key_dim),
        "k": F.normalize(torch.randn(tokens, key_heads, key_dim), dim=2),
        "v": torch.randn(tokens, heads, value_dim),
        "g": -F.softplus(torch.randn(tokens, heads) - 4),
        "beta": 2 * torch.rand(tokens, heads),
        "state": torch.randn(len(lengths), heads, key_dim, value_dim),
    }


def nearly_equal_keys(length, beta, **sizes):
    """Nothing decays, so every write has to undo the one before it."""
    inputs = delta_inputs([length], heads=1, **sizes)
    inputs["k"] = F.normalize(inputs["k"][:1] + 1e-2 * inputs["k"], dim=2)
    return inputs | {"g": torch.zeros(length, 1), "beta": torch.full((length, 1), beta)}


def extreme_decays(length, **sizes):
    inputs = delta_inputs([length], heads=3, **sizes)
    inputs["g"][3:25, 0], inputs["g"][::9, 1], inputs["g"][:, 2] = -1e4, -torch.inf, 0
    return inputs


def typed(inputs, dtype):
    return {name: t if name in ("g", "state") else t.to(dtype) for name, t in inputs.items()}


def check_delta_rule(inputs, lengths, device, dtype=torch.float32):
    def scan(q, k, v, g, beta, state=None):
        sequences = Sequences.of_lengths(lengths, v.device)
        run = DeltaRule().outputs if state is None else DeltaRule().scan
        return run((q, k, v, g, beta), state, sequences)

    assert_matches_float64(scan, typed(inputs, dtype), device, TOLERANCE[dtype])


def check_block_states(blocks, size, device, dtype=torch.float32, **sizes):
    lengths = [size * count for count in blocks]
    inputs = delta_inputs(lengths, **sizes)
    del inputs["state"]

    def scan(q, k, v, g, beta):
        blocks = Sequences.equal(len(v) // size, size, v.device)
        sequences = Sequences.of_lengths(lengths, v.device)
        return DeltaRule().clean_stream((q, k, v, g, beta), sequences, blocks)

    assert_matches_float64(scan, typed(inputs, dtype), device, TOLERANCE[dtype])
