import json

LEVEL = 1.5


def test_mup_plus_plus_stays_level_where_sp_drifts(cli, tmp_path):
    shape = ["--arch", "transformer", "--width", 32, "--depth", 2, "--steps", 2, "--device", "cpu"]
    result = cli("bench", "coordinates", *shape, "--plot", tmp_path / "plot.png", "--json")
    assert result.code == 0, result.err
    spreads = {
        (sweep["varied"], sweep["parameterization"]): sweep["spread"]
        for sweep in json.loads(result.out)["sweeps"]
    }
    for quantity in ("stream", "stream_change"):
        for varied in ("width", "depth"):
            assert spreads[varied, "mup++"][quantity] < LEVEL
            assert spreads[varied, "sp"][quantity] > LEVEL
        assert spreads["width", "mup"][quantity] < LEVEL
        assert spreads["depth", "mup"][quantity] > LEVEL
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
