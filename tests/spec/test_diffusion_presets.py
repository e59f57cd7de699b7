import json

import pytest

from longreach.spec import preset

PAPER = {
    "diffusion-attention": (3_033_152_000, 5.712, 24.209),
    "diffusion-hybrid": (3_359_858_720, 6.139, 9.442),
    "diffusion-mamba": (3_430_881_920, 6.232, 6.232),
}


@pytest.mark.parametrize("name", PAPER)
def test_inspect_gives_the_papers_figures_at_3b(cli, name):
    short, long = (
        json.loads(cli("inspect", name, "--size", "3b", "--context", context, "--json").out)
        for context in ("1k", "64k")
    )
    gigaflops = [round(found["flops_per_token"] / 1e9, 3) for found in (short, long)]
    assert (short["parameters"], *gigaflops) == PAPER[name]


def test_ntk_factor_raises_the_base_of_rope():
    mixer = preset("diffusion-attention", "3b", ntk_factor=16).blocks[0].mixer
    base = 10_000 * 16 ** (128 / 126)
    assert mixer.rope.frequencies(128)[1] == pytest.approx(base ** (-2 / 128))
