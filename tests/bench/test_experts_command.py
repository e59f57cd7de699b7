import json

import pytest

SMALL = ["--active", 8, "--width", 16, "--tokens", 8]


def test_bench_experts_times_and_plots_every_kind(cli, tmp_path):
    result = cli(
        "bench", "experts", "--experts", 16, *SMALL, "--plot", tmp_path / "p.png", "--json"
    )
    layers = {point["layer"] for point in json.loads(result.out)["results"]}
    assert layers > {"cdmoe", "cdmoe, plain indexing", "peer", "routed", "routed-shared"}
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--experts", "16,20"], "square number"),
        (["--experts", "many"], "numbers separated by commas"),
        (["--experts", "4"], "of only 4 experts"),
        (["--active", 6], "a multiple of the 4 heads"),
        (["--tokens", "many"], "such as 512 or 4k"),
        (["--plot", "."], "is a directory"),
        (["--plot", "missing/p.png"], "no folder"),
    ],
)
def test_bench_experts_refuses_before_it_measures(cli, options, message):
    result = cli("bench", "experts", *SMALL, *options)
    assert (result.code, result.out) == (2, "") and message in result.err
