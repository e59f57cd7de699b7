import json

import pytest


def test_all_blocks_scores_every_block_of_the_batch(cli):
    result = cli(
        *("bench", "objectives", "diffusion-attention", "--size", "100k", "--block-size", "1"),
        *("--rows", "2", "--length", "8", "--steps", "1", "--device", "cpu", "--json"),
    )
    report = json.loads(result.out)
    every, one = report["forms"]
    assert (every["form"], every["targets"], one["targets"]) == ("all-blocks", 16, 2)
    assert report["ratio"] == pytest.approx(every["step_ms"] / one["step_ms"])
