import json

import pytest

from longreach.objectives import block_diffusion


def test_both_forms_are_timed_on_the_same_batches(cli, monkeypatch):
    seen, blocks = {}, block_diffusion.BlockDiffusion.blocks

    def spy(objective, batch):
        seen.setdefault(type(objective), []).append([d.tolist() for d in batch.documents])
        return blocks(objective, batch)

    monkeypatch.setattr(block_diffusion.BlockDiffusion, "blocks", spy)
    result = cli(
        *("bench", "objectives", "diffusion-attention", "--size", "100k", "--block-size", "4"),
        *("--batch", "2", "--length", "8", "--steps", "1", "--device", "cpu", "--json"),
    )
    report = json.loads(result.out)
    every, one = (report["forms"][form]["step_ms"] for form in ("all-blocks", "single-frontier"))
    assert report["ratio"] == pytest.approx(every / one)
    assert seen[block_diffusion.AllBlocks] == seen[block_diffusion.SingleFrontier]
