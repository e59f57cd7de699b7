import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from longreach.ops.sampling import forbid, penalise, sample
from longreach.ops.sampling.portable import portable_sample

# Temperature, top-k, top-p, min-p.
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (0.0, 3, 0.5, 0.1),
    (1.0, 0, 1.0, 0.0),
    (0.6, 5, 1.0, 0.0),
    (1.0, 0, 0.7, 0.0),
    (2.0, 9, 0.8, 0.0),
    (1.5, 0, 1.0, 0.2),
    (3.0, 1, 1.0, 0.0),
    (3.0, 10**6, 1e-9, 0.0),
    (1e-30, 0, 1.0, 0.0),
]


def arguments(settings, device="cpu"):
    temperature, top_k, top_p, min_p = torch.tensor(settings, device=device).T.contiguous()
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),)).to(device)
    return keys, temperature.clone(), top_k.int(), top_p.clone(), min_p.clone()


@pytest.mark.parametrize("settings", SETTINGS[2:8])
def test_draws_follow_the_distribution_that_transformers_defines(settings):
    temperature, top_k, top_p, min_p = settings
    logits, draws = torch.randn(1, 20) * 1.5, 20_000
    scores = TopKLogitsWarper(top_k or 20)(None, logits / temperature)
    expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(1)[0]
    tokens, probability = sample(logits.expand(draws, -1), *arguments([settings] * draws))
    seen = tokens.bincount(minlength=20) / draws
    assert ((seen - expected).abs() <= 4.5 * (expected * (1 - expected) / draws).sqrt()).all()
    torch.testing.assert_close(probability, logits.softmax(1)[0, tokens])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 7),
        (torch.bfloat16, 4500),
        pytest.param(torch.float16, 300, marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, 126_463, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_draw_the_portable_tokens(kernel_device, dtype, size):
    check_against_portable(kernel_device, dtype, size, 40 if kernel_device.type == "cuda" else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [2, 16, 33, 4500])
@torch.no_grad()
def test_so_do_the_loops(dtype, size):
    check_against_portable("cpu", dtype, size, 30)


def check_against_portable(device, dtype, size, repeats):
    settings = arguments(SETTINGS * repeats, device)
    logits = (torch.randn(len(SETTINGS) * repeats, size + 3) * 2 - 5).to(device, dtype)
    logits[::2] += 20
    logits[:, size:], logits[:, 1] = 100, -torch.inf
    tokens, probability = sample(logits[:, :size], *settings)
    expected = portable_sample(logits[:, :size], *settings)
    assert torch.equal(tokens, expected[0])
    torch.testing.assert_close(probability, expected[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_a_spoiled_row_says_so_and_still_gives_a_valid_id(backend_device, spoiler):
    logits = torch.randn(3, 50, device=backend_device)
    logits[0, 7], logits[1] = spoiler, spoiler
    for draw in (sample, portable_sample):
        tokens, probability = draw(logits, *arguments([SETTINGS[5]] * 3, backend_device))
        assert probability.isnan().tolist() == [True, True, False]
        assert ((tokens >= 0) & (tokens < 50)).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_masks_and_penalties_change_only_the_logits_that_they_name(kernel_device, dtype):
    logits = torch.randn(len(SETTINGS), 2200).to(kernel_device, dtype)[:, :2100]
    expected, rows = logits.to("cpu", torch.float32, copy=True), [9, 0, -1, *range(3, 8)]
    words = torch.randint(-(2**31), 2**31, (len(rows), 66), dtype=torch.int32)
    words[2:, 1:] = 0
    for row, own in zip(rows, words.tolist(), strict=True):
        if row >= 0:
            expected[row, [i for i in range(2100) if not own[i // 32] >> i % 32 & 1]] = -torch.inf
    forbid(logits, torch.tensor(rows, device=kernel_device).int(), words.to(kernel_device))
    entries = [[1] * 8, list(range(8)), [2.0] * 8, [-0.5] * 8]
    expected[1, :8] = torch.minimum(expected[1, :8] * 2, expected[1, :8] / 2) - 0.5
    logits = penalise(logits, *(torch.tensor(part, device=kernel_device) for part in entries))
    assert torch.equal(logits.cpu(), expected)
    settings = arguments(SETTINGS, kernel_device)
    torch.testing.assert_close(sample(logits, *settings), portable_sample(logits, *settings))
