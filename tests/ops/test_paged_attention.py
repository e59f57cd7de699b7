"""Attention over a cache equals softmax over each whole sequence, written out in float64."""

from dataclasses import dataclass

import pytest
import torch

from longreach.ops import attention
from longreach.ops.attention import KeyValues
from longreach.state import History, Rows, Sequences, Step
from longreach.state.cache import PAGE_SIZE
from longreach.testing import assert_close
from tests.ops.cards import on_every_card


@dataclass(frozen=True)
class Case:
    lengths: tuple
    counts: tuple
    keep: tuple
    heads: tuple = (4, 2, 2)  # of queries, keys and values
    head_dim: int = 16
    window: int | None = None
    block: int = 1
    wanted: tuple | None = None
    value_dim: int | None = None
    sinks: int = 0


CASES = {
    "decode": Case((0, 64, 140), (1, 1, 1), (1, 0, 1)),
    "one long sequence": Case((400,), (1,), (1,), heads=(3, 1, 1)),
    "empty sequences": Case((5, 0, 70, 9), (0, 3, 0, 2), (0, 2, 0, 0), head_dim=5),
    "prefill": Case((130, 0), (70, 9), (6, 5), heads=(2, 1, 1), head_dim=24),
    "differential": Case((200, 3), (2, 5), (1, 5), heads=(8, 4, 2), head_dim=12),
    "blocks": Case((128, 8), (16, 11), (8, 0), heads=(2, 2, 2), block=8),
    "wanted rows": Case((70, 2, 0), (90, 5, 4), (9, 5, 4), wanted=(1, 0, 3)),
    "narrow values": Case((66,), (3,), (2,), head_dim=24, value_dim=16),
    "window": Case((0, 4, 100), (14, 1, 9), (13, 1, 3), window=6),
    "wide window": Case((300,), (140,), (3,), heads=(2, 2, 1), window=100),
    "window of one": Case((7,), (3,), (3,), window=1),
    "window and blocks": Case((12, 40), (10, 8), (4, 8), window=6, block=4, wanted=(5, 8)),
    "sinks": Case((0, 2, 8, 100), (14, 1, 3, 1), (13, 1, 2, 1), window=6, sinks=3),
    "many sinks": Case((300, 9), (2, 170), (2, 3), heads=(1, 1, 1), window=20, sinks=70),
    "sinks far behind": Case((1, 30), (90, 80), (9, 2), window=4, sinks=3, wanted=(2, 1)),
    "sinks and blocks": Case((0, 40), (18, 8), (16, 4), window=3, block=4, sinks=5),
}
LARGE = {
    "grouped decode": Case((9000, 1, 2000), (1, 1, 1), (1, 1, 0), (32, 8, 8), 128),
    "differential ring": Case((5000, 100), (1, 1), (1, 1), (40, 20, 10), 64, window=512),
    "denoising": Case((8192,), (64,), (32,), (20, 20, 20), 128, block=32),
    "long prefill": Case((3000, 0), (1500, 700), (1500, 700), (8, 4, 2), 64),
    "wide heads": Case((500,), (100,), (100,), (4, 2, 1), 160),
    "heads of 256": Case((3000, 70), (1, 1), (1, 1), (16, 4, 4), 256),
    "prefill, heads of 256": Case((500, 0), (100, 300), (100, 7), (8, 2, 2), 256),
    "sinks, decode": Case((5000, 2, 129), (1, 1, 1), (1, 1, 1), (9, 3, 3), 64, 128, sinks=4),
    "sinks, blocks": Case((640,), (16,), (8,), (4, 2, 2), 128, 100, block=8, sinks=70),
    "sinks, prefill": Case((900, 1), (700, 500), (700, 450), (9, 3, 3), 64, 128, sinks=4),
    "many sequences": Case((70,) * 150, (2, 0, 1) * 50, (1, 0, 1) * 50),
}


def expected_rows(q, k, v, case, length):
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    key = torch.arange(len(k), device=k.device)
    block = key[length:, None] // case.block * case.block
    recent = key > block - (case.window or len(k) + 1)
    seen = (key < block + case.block) & (recent | (key < case.sinks))
    scores = 0.3 * torch.einsum("ihd,jhd->hij", q.double(), k)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def check(case, device, dtype=torch.float32, tolerance=1e-5):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    count, (heads, key_heads, value_heads) = len(case.lengths), case.heads
    totals = [length + new for length, new in zip(case.lengths, case.counts, strict=True)]
    whole = [torch.randn(n, 2, key_heads, case.head_dim).to(device, dtype) for n in totals]
    wide = max(totals) // PAGE_SIZE + 3
    pages = torch.randperm(count * wide, device=device).int().view(count, wide)
    slots = torch.randperm(count, device=device).int()

    def cache_of(lengths):
        """Keys and values, with NaN wherever nothing was committed."""
        leading = (count, case.sinks + case.window) if case.window else (count * wide, PAGE_SIZE)
        cache = whole[0].new_full((2, *leading, key_heads, case.head_dim), torch.nan)
        for s, length in enumerate(lengths):
            at = torch.arange(length, device=device)
            at = at[(at < case.sinks) | (at >= length - (case.window or length))]
            entry = slots[s].expand(at.shape) if case.window else pages[s, at // PAGE_SIZE]
            ring = case.sinks + (at - case.sinks) % (leading[1] - case.sinks)
            cache[:, entry, at.where(at < case.sinks, ring)] = whole[s][at].transpose(0, 1)
        return cache[0], cache[1, ..., : case.value_dim].contiguous()

    def regrouped(values):
        return values[..., : case.value_dim].unflatten(1, (value_heads, -1)).flatten(2)

    cache, lengths = cache_of(case.lengths), ints(case.lengths)
    sequences = Sequences.of_lengths(case.counts, device)
    owner, offset = sequences.locate(sum(case.counts))
    history = History([], slots, pages, lengths, ints(case.keep), "some", 4 * max(totals))
    rows = case.wanted and Rows.last(case.wanted, case.counts, device)
    step = Step(sequences, lengths[owner] + offset, case.block, rows, history)
    k, v = torch.cat([kv[n:] for kv, n in zip(whole, case.lengths, strict=True)]).unbind(1)
    q = torch.randn(len(k), heads, case.head_dim).to(device, dtype)
    parts = zip(q.split(case.counts), whole, case.lengths, strict=True)
    expected = torch.cat(
        [expected_rows(q, kv[:, 0], regrouped(kv[:, 1]), case, n) for q, kv, n in parts]
    )
    index = rows.index if rows else slice(None)
    source = KeyValues(k, regrouped(v), case.window, *cache, case.sinks)
    actual = attention.attend(q[index], source, step, rows, 0.3)
    assert_close(actual, expected[index], "attention", tolerance)

    attention.commit(source, step)
    after = cache_of([n + kept for n, kept in zip(case.lengths, case.keep, strict=True)])
    torch.testing.assert_close(cache, after, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_kernels_equal_the_whole_softmax(name, kernel_device):
    check(CASES[name], kernel_device)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("few_queries", [0, 1000], ids=["products", "loops"])
def test_portable_code_equals_the_whole_softmax(name, few_queries, monkeypatch):
    monkeypatch.setattr("longreach.ops.attention.cached._FEW_QUERIES", few_queries)
    with torch.no_grad():
        check(CASES[name], torch.device("cpu"))


@pytest.mark.gpu
@on_every_card
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3), (torch.float16, 1e-3)]
)
def test_every_tile_and_type_equals_the_whole_softmax(name, dtype, tolerance):
    check(LARGE[name], torch.device("cuda"), dtype, tolerance)
