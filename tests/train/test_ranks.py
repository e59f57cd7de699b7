import json
import socket

import pytest
import torch
import yaml

from longreach.train import train
from longreach.train.world import World
from tests.models import micro_spec
from tests.train import children
from tests.train.runs import assert_same_run, micro_config, processes

OBJECTIVES, STRATEGIES = ["ar", "diffusion"], ["ddp", "fsdp"]
BAD_FILES = {"missing": "does not exist", "empty": "is empty", "short": "is too short"}


def config(text, objective="ar", **overrides):
    # A large epsilon keeps AdamW from magnifying the rounding of gradients that are nearly zero.
    settings = {"optimizer__eps": 1e-4, "optimizer__clip": 0.5, "validation__every": 2}
    return micro_config(text, objective, **settings | overrides)


def launch(target, size, *arguments):
    ranks = [
        processes.Process(target=target, args=(rank, size, *arguments), daemon=True)
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(180)
    assert [process.exitcode for process in ranks] == [0] * size


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    """Five rows a step never split evenly, so some ranks have fewer micro-batches than others."""
    folder, jobs = tmp_path_factory.mktemp("ranks"), []
    for objective in OBJECTIVES:
        train(config(text, objective), folder / objective)
        for parallel in STRATEGIES:
            split = config(text, objective, system__parallel=parallel, batch__micro_rows=1)
            jobs.append((split, folder / f"{objective}-{parallel}", None))
    # Blocks that read what earlier blocks export are the hard case for FSDP's hooks.
    sharing = config(text, arch=micro_spec("sambay-2"), steps=2)
    train(sharing, folder / "sharing")
    jobs.append((sharing.overridden({"system.parallel": "fsdp"}), folder / "sharing-fsdp", None))
    sharded = config(text, system__parallel="fsdp", system__recompute=True)
    (folder / "short.txt").write_text("One sentence.")
    (folder / "empty.txt").touch()
    failing = [(config(folder / f"{name}.txt"), folder / name, None) for name in BAD_FILES]
    launch(children.as_rank, 4, folder / "store4", [(sharded, folder / "from-four", 3), *failing])
    jobs.append((sharded, folder / "from-four", None))
    jobs += [(config(text, system__parallel=p), folder / f"half-{p}", 3) for p in STRATEGIES]
    launch(children.as_rank, 2, folder / "store2", jobs)
    return folder


@pytest.mark.parametrize("parallel", STRATEGIES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_two_ranks_match_one_process(runs, objective, parallel):
    assert_same_run(runs / f"{objective}-{parallel}", runs / objective, 1e-4)


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_a_run_saved_on_two_ranks_resumes_on_one(runs, text, parallel):
    assert not (runs / f"half-{parallel}" / "result.json").exists()
    train(config(text), runs / f"half-{parallel}", resume=True)
    assert_same_run(runs / f"half-{parallel}", runs / "ar", 1e-4)


def test_sharded_blocks_share_memory_and_keys_as_whole_ones_do(runs):
    assert_same_run(runs / "sharing-fsdp", runs / "sharing", 1e-4)


def test_a_run_saved_on_four_ranks_resumes_on_two(runs):
    assert (runs / "from-four" / "checkpoints" / "step-00000003" / "__3_0.distcp").exists()
    assert_same_run(runs / "from-four", runs / "ar", 1e-4)


@pytest.mark.parametrize(("name", "cause"), BAD_FILES.items())
def test_the_first_ranks_error_stops_every_rank(runs, name, cause):
    for rank in range(4):
        assert f"{name}.txt {cause}" in (runs / f"{name}.error{rank}").read_text()


def test_the_command_joins_torchruns_group_and_one_rank_reports(runs, text, tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config(text).model_dump(mode="json")))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    arguments = ["train", tmp_path / "run.yaml", "--out", tmp_path / "run", "--json", "--no-sample"]
    launch(children.as_launched, 2, port, arguments, tmp_path / "out")
    assert json.loads((tmp_path / "out0").read_text())["steps"] == 6
    assert (tmp_path / "out1").read_text() == ""
    assert_same_run(tmp_path / "run", runs / "ar", 1e-4)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("micro_rows", [1, 2, 100])
def test_ranks_share_every_row_once_in_as_many_micro_batches(size, micro_rows):
    worlds = [World(torch.device("cpu"), rank, size) for rank in range(size)]
    shares = [world.shares(range(70, 77), micro_rows) for world in worlds]
    assert [row for own in shares for share in own for row in share] == [*range(70, 77)]
    assert len({len(own) for own in shares}) == 1
    assert max(len(share) for own in shares for share in own) <= micro_rows
