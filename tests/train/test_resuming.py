import random
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import longreach
from longreach import LongreachError
from longreach.data import prepare
from longreach.objectives import Batch
from longreach.text import ByteTokenizer
from longreach.train import Result, TrainConfig, load_config, train
from tests.train import children
from tests.train.children import StopAt
from tests.train.runs import assert_same_run, column, micro_config, processes, weights, write_text

SAMPLES = Path(__file__).parents[1] / "samples"


@contextmanager
def one_thread():
    """As in the child processes, since a sum's rounding depends on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    with one_thread():
        train(micro_config(text), folder := tmp_path_factory.mktemp("unbroken"))
    return folder


@pytest.fixture(scope="module")
def _at_step_3(text, tmp_path_factory):
    with one_thread():
        config = micro_config(text, checkpoint__every=2)
        return stopped(config, tmp_path_factory.mktemp("stopped"), 3)


@pytest.fixture
def run(_at_step_3, tmp_path):
    """A run that was stopped halfway, with checkpoints of steps 2 and 3."""
    return shutil.copytree(_at_step_3, tmp_path / "run")


def start(target, config, out, *arguments):
    ours, theirs = processes.Pipe()
    child = processes.Process(target=target, args=(config, out, theirs, *arguments), daemon=True)
    child.start()
    theirs.close()
    return child, ours


def stopped(config, out, step):
    with pytest.raises(SystemExit):
        train(config, out, observer=StopAt(step))
    return out


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_killed_20_times_ends_with_the_bits_of_an_unbroken_one(text, tmp_path):
    config = micro_config(text, steps=64, validation__every=10)
    train(config, tmp_path / "unbroken")
    config, run = config.overridden({"checkpoint.every": 2}), tmp_path / "killed"
    partial = run / "checkpoints" / ".partial"
    draw, during_saves = random.Random(0), 0
    for kill in range(20):
        child, pipe = start(children.reporting, config, run, 3)
        if kill % 4 == 0:  # While it prepares, loads or takes its first step.
            time.sleep(draw.uniform(0, 0.15))
        else:
            step, began = pipe.recv(), time.monotonic()
            if step % 2:
                pipe.recv()
            while kill % 2 and not partial.exists() and not pipe.poll(0.001):
                pass
            time.sleep(draw.uniform(0, 2 if kill % 2 else 20) * (time.monotonic() - began))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        during_saves += partial.exists()
        if (run / "model").exists():
            longreach.load(run)
    assert during_saves >= 2 and column(run, "step")[-1] > 4
    train(config.overridden({"checkpoint.every": 62}), run, resume=True)
    assert_same_run(run, tmp_path / "unbroken")
    assert sorted(p.name for p in partial.parent.iterdir()) == ["step-00000062", "step-00000064"]


@pytest.mark.parametrize(
    ("number", "error", "objective"),
    [(signal.SIGTERM, SystemExit, "ar"), (signal.SIGINT, KeyboardInterrupt, "diffusion")],
)
def test_a_signal_saves_and_the_folder_alone_resumes(tmp_path, number, error, objective):
    config = micro_config(write_text(tmp_path / "text.jsonl"), objective)
    train(config, tmp_path / "unbroken")
    handler = signal.getsignal(number)
    with pytest.raises(error):
        train(config, tmp_path / "run", observer=StopAt(3, number))
    assert signal.getsignal(number) is handler
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000003"]
    (tmp_path / "text.jsonl").unlink()
    train(TrainConfig(), (tmp_path / "run").rename(tmp_path / "moved"), resume=True)
    assert_same_run(tmp_path / "moved", tmp_path / "unbroken")


def test_seeded_runs_have_identical_bits_and_leave_the_callers_random_state(
    text, unbroken, tmp_path
):
    state = torch.get_rng_state()
    for name in "ab":
        train(micro_config(text, steps=20, seed=1, system__deterministic=True), tmp_path / name)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert column(tmp_path / "a", "loss")[0] != column(unbroken, "loss")[0]
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.are_deterministic_algorithms_enabled()


def test_two_processes_cannot_write_one_run(text, tmp_path):
    child, pipe = start(children.reporting, micro_config(text), tmp_path, 1)
    pipe.recv()
    before = contents(tmp_path)
    with pytest.raises(LongreachError, match="another process is training in"):
        train(micro_config(text), tmp_path, resume=True)
    assert contents(tmp_path) == before
    child.kill()


@pytest.mark.parametrize(
    ("step", "most_bytes", "file"),
    [(3, 5_000, "model"), (4, 50_000, "step-00000006"), (4, 1_000, "metrics.jsonl")],
)
def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(
    text, run, unbroken, step, most_bytes, file
):
    config = micro_config(text, checkpoint__every=6)
    before = contents(run / "checkpoints"), contents(run / "model")
    child, pipe = start(children.filling_the_disk, config, run, step, most_bytes)
    message = pipe.recv()
    child.join()
    assert file in message and "File too large" in message and "step-00000003 is whole" in message
    assert (contents(run / "checkpoints"), contents(run / "model")) == before
    train(config, run, resume=True)
    assert_same_run(run, unbroken)


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_checkpoint(text, run):
    before = weights(run)
    with pytest.raises(LongreachError, match=r"is (nan|inf) at step 5.*step-00000003 is whole"):
        train(
            micro_config(text, optimizer__learning_rate=1e30, checkpoint__every=6), run, resume=True
        )
    torch.testing.assert_close(weights(run), before, rtol=0, atol=0)
    assert train(micro_config(text, optimizer__learning_rate=1e-3), run, resume=True).loss < 6
    assert column(run, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "progress.json"])
def test_a_truncated_checkpoint_is_named_and_nothing_is_overwritten(run, unbroken, name):
    last = run / "checkpoints" / "step-00000003"
    (last / name).write_bytes((last / name).read_bytes()[:40])
    before = contents(run)
    with pytest.raises(LongreachError, match=f"step-00000003.*{name}"):
        train(TrainConfig(), run, resume=True)
    assert contents(run) == before
    shutil.rmtree(last)
    train(TrainConfig(checkpoint={"every": 6}), run, resume=True)
    assert_same_run(run, unbroken)


def test_a_run_that_failed_in_its_first_step_is_replaced(text, unbroken, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(micro_config(text, seed=1), tmp_path, batches=lambda rows: 1 / 0)
    train(micro_config(text), tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_run_can_grow_but_not_change_its_model_or_data(text, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    result = Result.model_validate_json((unbroken / "result.json").read_text())
    assert train(micro_config(text), tmp_path, resume=True) == result
    for key, value in {"seed": 1, "batch.rows": 2, "data.path": "other.txt", "size": "1m"}.items():
        with pytest.raises(LongreachError, match=f"started with {key} .* cannot resume"):
            train(load_config(None, {key: value}), tmp_path, resume=True)
    with pytest.raises(LongreachError, match="at step 6, past steps=4"):
        train(TrainConfig(steps=4), tmp_path, resume=True)
    assert train(TrainConfig(steps=8), tmp_path, resume=True).steps == 8
    assert load_config(tmp_path / "config.yaml").steps == 8


def test_a_copy_goes_on_as_the_run_itself_would_and_leaves_it_alone(text, tmp_path):
    train(micro_config(text, schedule__warmup=0.5), tmp_path / "run")
    before = contents(tmp_path / "run")
    with pytest.raises(LongreachError, match="past steps=4"):
        train(TrainConfig(steps=4), tmp_path / "copy", origin=tmp_path / "run")
    assert not (tmp_path / "copy").exists()
    longer = {"config": TrainConfig(steps=12), "out": tmp_path / "copy", "origin": tmp_path / "run"}
    with pytest.raises(SystemExit):
        train(**longer, observer=StopAt(8))
    with pytest.raises(LongreachError, match="already exists"):
        train(**longer)
    train(**longer, resume=True)
    assert contents(tmp_path / "run") == before
    train(TrainConfig(steps=12), tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "copy", tmp_path / "run")
    # The warm-up still ends at step 3, so the rate falls over the other nine.
    rates = column(tmp_path / "copy", "learning_rate")
    assert [rate / rates[2] for rate in rates[6:]] == pytest.approx(
        [n / 9 for n in range(6, 0, -1)]
    )


def test_a_corpus_may_move_but_not_change(text, run, tmp_path):
    prepare(text, tmp_path / "same", ByteTokenizer())
    prepare(write_text(tmp_path / "other.jsonl", 50), tmp_path / "other", ByteTokenizer())
    for key in ("data.path", "data.validation"):
        with pytest.raises(LongreachError, match=f"started with {key}"):
            train(load_config(None, {key: str(tmp_path / "other")}), run, resume=True)
    run = stopped(micro_config(tmp_path / "same"), tmp_path / "on-corpus", 1)
    moved = (tmp_path / "same").rename(tmp_path / "moved")
    with pytest.raises(LongreachError, match="same, which is gone"):
        train(TrainConfig(), run, resume=True)
    assert train(micro_config(moved), run, resume=True).steps == 6


def test_a_callers_batches_are_asked_for_each_row_once(text, tmp_path):
    asked = []

    def batches(rows):
        asked.extend(rows)
        return Batch([torch.arange(row, row + 17) for row in rows], [*rows])

    config = micro_config("unused", batch__micro_rows=2)
    result = train(
        config,
        tmp_path,
        batches=batches,
    )
    assert asked == [*range(30)] and result.held_out is None


def test_a_run_in_the_first_format_resumes(tmp_path):
    run = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    before = column(run, "loss")
    result = train(TrainConfig(steps=3), run, resume=True)
    assert column(run, "loss")[:2] == before
    assert result.loss == pytest.approx(5.488562, rel=1e-4)
    (run / "run.json").write_text('{"version": 4}')
    with pytest.raises(LongreachError, match="4 is newer than this Longreach reads"):
        train(TrainConfig(), run, resume=True)
