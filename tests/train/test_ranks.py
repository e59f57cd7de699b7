import json
import socket

import pytest
import torch
import yaml

import longreach
from longreach.testing import random_model
from longreach.train import train
from longreach.train.world import World
from tests.models import micro_spec
from tests.train import children
from tests.train.runs import assert_same_run, column, hybrid, micro_config, processes

OBJECTIVES, STRATEGIES = ["ar", "diffusion"], ["ddp", "fsdp"]
# Muon orthogonalises in bf16, which magnifies the rounding of a gradient.
TUNINGS = {"lora": ({"lora__rank": 3}, 1e-4), "muon": ({"optimizer__kind": "muon"}, 2e-3)}
MATCHES = ["logits", "mixers"]
BAD_FILES = {"missing": "does not exist", "empty": "is empty", "short": "is too short"}


def config(text, objective="ar", **overrides):
    # A large epsilon keeps AdamW from magnifying the rounding of gradients that are nearly zero.
    settings = {"optimizer__eps": 1e-4, "optimizer__clip": 0.5, "validation__every": 2}
    return micro_config(text, objective, **settings | overrides)


def launch(target, size, *arguments, code=0):
    ranks = [
        processes.Process(target=target, args=(rank, size, *arguments), daemon=True)
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(180)
    assert [process.exitcode for process in ranks] == [code] * size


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
    random_model(hybrid()).bfloat16().save(folder / "base")
    for name, (settings, _) in TUNINGS.items():
        tuned = config(text, arch=None, init=str(folder / "base"), steps=3, **settings)
        train(tuned, folder / name)
        for parallel in STRATEGIES:
            job = tuned.overridden({"system.parallel": parallel}), folder / f"{name}-{parallel}"
            jobs += [(*job, 1), (*job, None)]
    for match in MATCHES:
        first, second = hybrid().blocks
        student = hybrid().replace(blocks=[first, second.replace(mixer=first.mixer)])
        teacher = {"model": str(folder / "base"), "match": match}
        train(taught := config(text, arch=student, teacher=teacher, steps=2), folder / match)
        for parallel in STRATEGIES:
            job = taught.overridden({"system.parallel": parallel}), folder / f"{match}-{parallel}"
            jobs.append((*job, None))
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
@pytest.mark.parametrize("match", MATCHES)
def test_two_ranks_learn_from_a_teacher_as_one_process_does(runs, match, parallel):
    assert_same_run(runs / f"{match}-{parallel}", runs / match, 1e-4)


@pytest.mark.parametrize("parallel", STRATEGIES)
@pytest.mark.parametrize("name", TUNINGS)
def test_lora_and_muon_stop_and_resume_on_two_ranks_as_on_one(runs, name, parallel):
    assert_same_run(runs / f"{name}-{parallel}", runs / name, TUNINGS[name][1])


def test_a_rank_that_hangs_ends_every_rank_with_its_place(text, tmp_path):
    launch(children.hanging, 2, tmp_path / "store", config(text), tmp_path / "run", code=2)
    logs = [(tmp_path / f"run.error{rank}").read_text() for rank in range(2)]
    for rank, log in enumerate(logs):
        assert f"error: rank {rank} has hung or waited" in log and "system.timeout_minutes" in log
    assert "time.sleep(600)" in logs[0] and "time.sleep" not in logs[1]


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


def launch_the_command(settings, size, out):
    (file := out.with_suffix(".yaml")).write_text(yaml.safe_dump(settings.model_dump(mode="json")))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    arguments = ["train", file, "--out", out, "--json", "--no-sample"]
    launch(children.as_launched, size, port, arguments, out.with_name("out"))


@pytest.mark.slow
def test_a_sharded_chat_run_matches_one_process_in_less_memory(tmp_path):
    model = longreach.Model(longreach.preset("transformer", width=512, depth=12, vocab_size=257))
    model.save(tmp_path / "base")
    (chats := tmp_path / "chats.csv").write_text("prompt,completion\n" + "to be?,or not\n" * 20)
    settings = config(chats, arch=None, init=str(tmp_path / "base"), steps=2, batch__rows=2)
    settings = settings.overridden({"batch.length": 32, "optimizer.learning_rate": 1e-4})
    launch_the_command(settings, 1, tmp_path / "one")
    launch_the_command(settings.overridden({"system.parallel": "fsdp"}), 2, tmp_path / "two")
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)
    one, two = (max(column(tmp_path / name, "memory_bytes")) for name in ("one", "two"))
    # Halving the weights, gradients and moments saves 8 bytes a parameter, less a gathered block.
    assert one - two > 6 * model.spec.parameter_count()


def test_the_command_joins_torchruns_group_and_one_rank_reports(runs, text, tmp_path):
    launch_the_command(config(text), 2, tmp_path / "run")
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
