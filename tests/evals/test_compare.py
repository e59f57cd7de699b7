import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from html.parser import HTMLParser
from math import log
from pathlib import Path

import pytest
import torch

import longreach
from longreach import LongreachError
from longreach.evals.compare import Plan, campaign, caveats, load_plan, report, run_plan, saved_plan
from longreach.evals.compare.entries import settle
from longreach.evals.compare.report import write_report
from longreach.evals.compare.results import ACCURACY, BITS_PER_BYTE, Comparison, Group, Search
from longreach.evals.compare.runs import read_run
from longreach.evals.solver import Cell
from longreach.plots import series_style
from longreach.train import Diverged, TrainConfig, train

ROOT = Path(__file__).parents[2]
MARKUP = "<img src=x onerror=alert(1)> $a_b$ ../"
MICRO = {
    "arch": "transformer",
    "depth": 2,
    "model.width": 16,
    "steps": 4,
    "batch.rows": 2,
    "batch.length": 32,
    "system.device": "cpu",
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(f"line {n * n % 97} of many." for n in range(400)))
    return str(path)


@pytest.fixture(scope="module")
def plan(text):
    arms = {"plain": {}, "twin": {}, MARKUP: {"optimizer": {"learning_rate": 1e-6}}}
    return Plan.parse({"title": MARKUP, "arms": arms, "seeds": 2, "train": MICRO | {"data": text}})


@pytest.fixture(scope="module")
def done(plan, tmp_path_factory):
    out = tmp_path_factory.mktemp("compare") / "out"
    return run_plan(plan, out, jobs=1), out


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr(report, "charts", lambda comparison, folder: [])


def parsed(page):
    tags, words, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed(page.read_text(encoding="utf-8"))
    return tags, " ".join(words)


def test_equal_arms_tie_and_a_stalled_one_loses(done):
    results = json.loads((done[1] / "results.json").read_text())
    plain, twin, _ = ([run["score"] for run in arm["runs"]] for arm in results["arms"])
    assert plain == twin and plain[0] != plain[1]
    assert results["arms"][0]["score"]["stderr"] == pytest.approx(abs(plain[0] - plain[1]) / 2)
    tie, win, _ = results["differences"]
    assert (tie["verdict"], tie["mean"], tie["paired"]) == ("within noise", 0, True)
    assert (win["first"], win["second"]) == ("plain", MARKUP) and win["mean"] < 0
    assert tie["caveats"] == [caveats.UNSEARCHED, caveats.UNCONVERGED]
    assert all("; ".join(tie["caveats"]) in sentence for sentence in results["conclusions"])


def test_a_run_equals_one_trained_by_hand(done, text, tmp_path):
    alone = train(TrainConfig().overridden(MICRO | {"data.path": text, "seed": 1}), tmp_path)
    assert done[0].groups[0].scores[1] == alone.held_out.bits_per_byte


def test_the_report_stands_alone_and_names_stay_text(done):
    tags, words = parsed(done[1] / "report.html")
    images = [attributes for tag, attributes in tags if tag == "img"]
    assert images and all(image["src"].startswith("data:image/png") for image in images)
    assert not {tag for tag, _ in tags} & {"script", "link"}
    assert MARKUP in words and "plain and twin are within noise" in words
    assert len(list(done[1].glob("runs/*/run.json"))) == 6


def test_the_report_says_what_was_measured(done, text):
    words, run = parsed(done[1] / "report.html")[1], done[0].groups[0].runs[0]
    assert text in words and "bytes, with 257 ids" in words
    assert f"{run.held_out.tokens} of the {run.held_out.available_tokens} held-out" in words
    assert f"2 × {run.identity.spec.blocks[0].mixer.describe()}" in words
    assert f"longreach compare {done[1] / 'plan.json'} --out out-again" in words


def test_the_report_names_every_device_that_trained_a_seed(done):
    first, second = done[0].groups[0].runs
    moved = replace(second, trial=second.trial.replace(device="A GPU"))
    comparison = Comparison("", BITS_PER_BYTE, [Group("a", None, [first, moved])])
    assert [setup["device"] for setup in comparison.setups] == ["A GPU and CPU"]


def test_tables_and_figures_are_written_for_papers(done):
    comparison, out = done
    with (out / "results.csv").open() as file:
        rows = {row["arm"]: float(row["bits_per_byte"]) for row in csv.DictReader(file)}
    assert rows == {group.arm: group.score.mean for group in comparison.groups}
    latex = (out / "results.tex").read_text()
    assert r"\$a\_b\$" in latex and caveats.UNSEARCHED in latex and f"{rows['twin']:.3f}" in latex
    for name in ("scores", "curves", "flops", "seconds"):
        pdf = (out / "plots" / f"{name}-1.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    in_grey = {(style["linestyle"], style["marker"]) for style in map(series_style, range(30))}
    assert len(in_grey) == 30


def test_the_reports_command_repeats_the_comparison(cli, text, tmp_path, monkeypatch, no_charts):
    monkeypatch.chdir(tmp_path)
    settings = [f"--set={key}={value}" for key, value in MICRO.items() if key != "arch"]
    options = ["--arch", "transformer", "--data", text, "--seeds", 1, "--jobs", 1]
    first = json.loads(cli("compare", *options, *settings, "--out", "a b", "--json").out)
    again = json.loads(cli(*shlex.split(first["command"])[1:], "--json").out)
    assert "plan.json" not in first["command"] and (tmp_path / "a b-again").is_dir()
    assert (again["plan"], again["arms"][0]["score"]) == (first["plan"], first["arms"][0]["score"])


def test_python_compares_plans_and_finished_runs(done, text, tmp_path, no_charts):
    plan = {"arms": ["a"], "seeds": 1, "train": MICRO | {"data": Path(text)}}
    (row,) = longreach.compare(plan, tmp_path / "a").table
    assert row["bits_per_byte"] == done[0].groups[0].scores[0]
    assert longreach.compare(tmp_path / "a" / "plan.json", tmp_path / "a").table == [row]
    assert longreach.compare([tmp_path / "a"], tmp_path / "b").table[0]["tokens"] == 4 * 2 * 32
    for wrong, message in [(3, "expected a plan"), ({"arms": print}, "only data"), ({}, "arms")]:
        with pytest.raises(LongreachError, match=message):
            longreach.compare(wrong, tmp_path / "c")


@pytest.mark.parametrize(
    ("rates", "widen", "tried", "at_edge"),
    [
        ([0.002, 0.004, 0.008], 4, [0.002, 0.004, 0.008], False),
        ([0.001, 0.002], 4, [0.001, 0.002, 0.004, 0.008], False),
        ([0.008, 0.016], 4, [0.002, 0.004, 0.008, 0.016], False),
        ([0.003], 4, [0.001, 0.003, 0.009], False),
        ([0.0005, 0.001], 1, [0.0005, 0.001, 0.002], True),
    ],
)
def test_a_search_widens_until_its_best_rate_is_inside(
    done, text, tmp_path, monkeypatch, no_charts, rates, widen, tried, at_edge
):
    run, configs = done[0].groups[0].runs[0], {}

    def best_at_4e_3(folder):
        rate = configs[folder].optimizer.learning_rate
        config = run.config.overridden({"optimizer.learning_rate": rate})
        return replace(run, config=config, score=2 + abs(log(rate / 0.004)))

    monkeypatch.setattr(
        campaign.Job, "__call__", lambda j: configs.update({j.folder: j.entry.config})
    )
    monkeypatch.setattr(campaign, "read_run", best_at_4e_3)
    plan = {"arms": ["a"], "learning_rates": rates, "widen": widen, "train": MICRO | {"data": text}}
    result = longreach.compare(plan, tmp_path)
    assert [group.learning_rate for group in result.searches[0].tried] == tried
    assert result.caveats(*result.groups) == [caveats.AT_EDGE] * at_edge + [caveats.UNCONVERGED]


def test_a_search_is_tested_on_examples_of_its_own(tmp_path, monkeypatch, no_charts):
    tests = []

    def note_the_test(*arguments, samples, seed):
        tests.append(seed)
        return [Cell(32, None, [1.0])]

    monkeypatch.setattr(campaign, "measure_accuracy", note_the_test)
    plan = {"arms": ["a"], "seeds": 2, "task": "mqar", "learning_rates": 0.01, "widen": 0}
    longreach.compare(plan | {"train": MICRO}, tmp_path)
    assert tests[0] != tests[1] == tests[2]


def test_a_search_that_ties_goes_no_further(done):
    run = done[0].groups[0].runs[0]
    configs = (run.config.overridden({"optimizer.learning_rate": rate}) for rate in (1e-3, 2e-3))
    tried = [Group("a", None, [replace(run, config=config, score=1.0)]) for config in configs]
    assert Search(tried, ACCURACY).next_rate is None


def test_convergence_is_doubted_for_few_tokens_or_a_falling_loss(done):
    run = done[0].groups[0].runs[0]
    level = replace(run, config=run.config.replace(steps=10**5), training_curve=[(0, 2.0)] * 10)
    falling = replace(level, training_curve=[(n, 3 - n / 10) for n in range(10)])
    assert list(caveats.unconverged([level])) == []
    assert "tokens a parameter" in next(caveats.unconverged([run]))
    assert "still fell" in next(caveats.unconverged([falling]))


def test_scores_of_different_samples_say_so(done):
    run = done[0].groups[0].runs[0]
    other = replace(run, held_out=run.held_out.replace(tokens=run.held_out.tokens - 1))
    for second, differ in ((run, False), (other, True)):
        groups = [Group("a", None, [run]), Group("b", None, [second])]
        (sentence,) = Comparison("", BITS_PER_BYTE, groups).conclusions
        assert (caveats.OTHER_SAMPLES in sentence) == differ


def test_a_tasks_differences_are_also_given_at_each_length(done):
    run = done[0].groups[0].runs[0]

    def group(name, *at_128):
        runs = []
        for seed, mark in enumerate(at_128):
            trial = run.trial.replace(cells=[Cell(64, None, [1.0]), Cell(128, None, [mark])])
            config = run.config.replace(seed=seed)
            runs.append(replace(run, config=config, trial=trial, score=(1 + mark) / 2))
        return Group(name, None, runs)

    groups = [group("a", 0.9, 0.6), group("b", 0.5, 0.4)]
    gaps = Comparison("", ACCURACY, groups).differences[0].by_length
    assert gaps[64].mean == 0 and (gaps[128].mean, gaps[128].stderr) == pytest.approx((0.3, 0.1))


@pytest.mark.parametrize(
    ("second", "verdict"),
    [([2.1, 2.61, 3.09], "differs"), ([2.2, 2.4, 3.1], "within noise"), ([2.5], "too few seeds")],
)
def test_verdicts_follow_the_paired_interval(done, second, verdict):
    run = done[0].groups[0].runs[0]

    def group(name, scores):
        runs = [
            replace(run, score=s, config=run.config.replace(seed=n)) for n, s in enumerate(scores)
        ]
        return Group(name, None, runs)

    groups = [group("a", [2.0, 2.5, 3.0]), group("b", second)]
    assert Comparison("", BITS_PER_BYTE, groups).differences[0].verdict == verdict


def test_several_sizes_give_each_arm_a_scaling_law(done, tmp_path):
    run, groups = done[0].groups[0].runs[0], []
    for steps in (10, 100, 1000, 10000):
        longer = replace(run, config=run.config.replace(steps=steps))
        loss = 30 * (longer.tokens * longer.flops_per_token) ** -0.15 + 1.2
        groups.append(Group("a", str(steps), [replace(longer, score=loss)]))
    write_report(Comparison("", BITS_PER_BYTE, groups), tmp_path)
    law = json.loads((tmp_path / "results.json").read_text())["scaling"]["a"]
    assert [law[name]["mean"] for name in "AbC"] == pytest.approx([30, 0.15, 1.2])
    assert (tmp_path / "plots" / "scaling-1.png").exists()


def test_a_comparison_can_gain_seeds_but_not_change(cli, done, tmp_path, no_charts):
    out = shutil.copytree(done[1], tmp_path / "moved")
    for change in (["--steps", 5], ["--seeds", 1], ["--arch", "mamba"]):
        refused = cli("compare", "--resume", "--out", out, *change)
        assert refused.code == 2 and "holds another comparison" in refused.err
    more = ["--seeds", 3, "--set", "batch.micro_rows=1", "--jobs", 1]
    assert "3 of 9 to train" in cli("compare", "--resume", "--out", out, *more).err


def test_a_compared_run_goes_on_in_a_copy_and_not_in_place(cli, done, tmp_path, no_charts):
    out = shutil.copytree(done[1], tmp_path / "moved")
    compare = ["compare", "--resume", "--out", out, "--jobs", 1]
    advice = shlex.split(cli(*compare).out.partition("longer: longreach")[2])
    assert advice == ["train", "--from", str(out / "runs" / "plain-seed0"), "--steps", "40"]
    winner = cli(*advice, "--steps", 6, "--out", tmp_path / "winner", "--no-sample", "--json")
    assert json.loads(winner.out)["steps"] == 6 and cli(*compare).code == 0
    train(TrainConfig(steps=5), out / "runs" / "plain-seed1", resume=True)
    assert "plain-seed1 no longer has the steps" in cli(*compare).err


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_parallel_runs_survive_a_kill_and_equal_serial_ones(plan, done, tmp_path, no_charts):
    file, out = tmp_path / "plan.yaml", tmp_path / "out"
    file.write_text(plan.model_dump_json())
    command = [sys.executable, "-m", "longreach", "compare", file, "--out", out, "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not any(out.glob("runs/*/trial.json")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
        process.stderr.read()  # Ends only once the workers have gone too.
    resumed = run_plan(saved_plan(out), out, jobs=1)
    for before, after in zip(done[0].groups, resumed.groups, strict=True):
        assert after.scores == pytest.approx(before.scores, rel=1e-6)


def test_the_search_picks_the_best_rate_that_does_not_diverge(text, tmp_path, monkeypatch):
    def fragile(config, *arguments, **options):
        result = train(config, *arguments, **options)
        if config.optimizer.learning_rate == 0.02:
            raise Diverged("the loss is nan")
        return result

    monkeypatch.setattr(campaign, "train", fragile)
    settings = {"arms": {"a": {}}, "seeds": 1, "learning_rates": [0.02, 1e-5, 0.01]}
    result = run_plan(Plan.parse(settings | {"train": MICRO | {"data": text}}), tmp_path, jobs=1)
    assert result.groups[0].learning_rate == 0.01
    assert result.groups[0].scores.keys().isdisjoint(result.searches[0].best.scores)
    assert len(result.searches[0].tried) == 3
    assert "diverged" in parsed(tmp_path / "report.html")[1]


def test_arms_train_and_are_tested_on_a_generated_task(tmp_path):
    task = {"name": "passkey", "shortest": 70, "lengths": [80, 96], "depths": [0, 1], "samples": 2}
    arms = {"ar": {}, "diffusion": {"objective": "diffusion", "model": {"block_size": 8}}}
    shared = MICRO | {"batch.length": 80}
    plan = Plan.parse({"arms": arms, "seeds": 1, "task": task, "train": shared})
    results = run_plan(plan, tmp_path, jobs=1).as_json()
    assert [len(arm["cells"]) for arm in results["arms"]] == [4, 4]
    assert results["metric"] == "accuracy" and "unsolved" in results["warnings"][-1]
    assert [gap["length"] for gap in results["differences"][0]["by_length"]] == [80, 96]


def test_a_test_that_runs_out_of_memory_is_named_and_resumes(tmp_path, monkeypatch, no_charts):
    def too_large(*arguments, **keywords):
        raise torch.OutOfMemoryError

    task = {"name": "mqar", "samples": 2}
    plan = Plan.parse({"arms": ["mamba"], "seeds": 1, "task": task, "train": MICRO})
    with monkeypatch.context() as patch, pytest.raises(LongreachError, match="fewer --jobs"):
        patch.setattr("longreach.evals.compare.campaign.measure_accuracy", too_large)
        run_plan(plan, tmp_path, jobs=1)
    assert run_plan(plan, tmp_path, jobs=1).groups[0].runs[0].trial.cells


@pytest.mark.parametrize(
    ("task", "length", "arm"),
    [
        ({"name": "mqar", "settings": {"pairs": 1, "vocab_size": 16}}, 8, {}),
        (
            {"name": "passkey", "settings": {"digits": 1}},
            56,
            {"objective": "diffusion", "model": {"block_size": 4}},
        ),
    ],
    ids=["mqar", "passkey"],
)
def test_an_easy_task_is_learnt(task, length, arm, tmp_path, no_charts):
    shared = MICRO | {"model.width": 32, "steps": 120, "batch.rows": 8, "batch.length": length}
    plan = {"arms": {"a": arm}, "seeds": 1, "task": task | {"samples": 20}, "train": shared}
    (group,) = run_plan(Plan.parse(plan), tmp_path, jobs=1).groups
    assert group.score.mean > 0.5  # Guessing gets about an eighth.


def test_a_setting_is_varied_from_a_trained_model(cli, done, text, tmp_path, no_charts):
    start = done[0].groups[0].runs[0]
    options = ["--vary", "optimizer.learning_rate=1e-9,1e-2", "--seeds", 1, "--steps", 4]
    settings = [f"--set={s}" for s in (f"init={start.folder}", "batch.rows=2", "batch.length=32")]
    run = cli("compare", *options, *settings, "--data", text, "--out", tmp_path, "--jobs", 1)
    assert "one seed cannot tell" in run.out
    unmoved, moved = sorted(
        (read_run(path).score for path in tmp_path.glob("runs/*")), reverse=True
    )
    assert moved < unmoved == pytest.approx(start.score, rel=1e-2)


def test_matching_by_operations_resizes_arms_and_keeps_their_data(text, tmp_path):
    arms = {"transformer": {}, "mamba2": {}, "diffusion-attention": {}}
    shared = {"data": text, "batch.length": 1024}
    plan = Plan.parse({"arms": arms, "sizes": ["300k"], "match": "flops", "train": shared})
    entries = settle(plan, tmp_path, "cpu")
    costs = [entry.flops_per_token for entry in entries]
    assert max(costs) < 1.05 * min(costs)
    assert entries[2].spec.parameter_count() < 200_000
    assert len({(e.config.steps, e.config.batch, e.config.data) for e in entries}) == 1


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"steps": 2}, "budgets differ"),
        ({"tokenizer": "bpe:270"}, "tokenizers differ"),
        ({"objective": "diffusion"}, "objectives differ"),
        ({"data.held_out": 0.2}, "data differ"),
    ],
)
def test_finished_runs_on_unequal_terms_get_no_verdict(
    cli, done, text, tmp_path, no_charts, change, warning
):
    train(TrainConfig().overridden(MICRO | {"data.path": text} | change), tmp_path / "other")
    ours = [run.folder for run in done[0].groups[0].runs]
    command = ["compare", *ours, tmp_path / "other", "--out", tmp_path / "out", "--json"]
    results = json.loads(cli(*command).out)
    assert [len(arm["runs"]) for arm in results["arms"]] == [2, 1]
    assert results["differences"][0]["verdict"] == "not comparable"
    assert warning in results["warnings"][0]
    assert "already holds" in cli(*command).err


def test_plans_take_one_size_alone_and_refuse_an_arm_twice():
    plan = Plan.parse({"arms": ["mamba"], "sizes": "tiny", "learning_rates": "1e-3"})
    assert (plan.sizes, plan.learning_rates) == (("tiny",), (0.001,))
    with pytest.raises(LongreachError, match="arms: an entry is given twice"):
        Plan.parse({"arms": ["mamba", "mamba"]})


def test_weights_that_overflow_at_a_save_count_as_divergence(text, tmp_path, no_charts):
    shared = MICRO | {"data": text, "steps": 2, "checkpoint.every": 1}
    arms = {"wild": {"optimizer": {"learning_rate": 1e30, "weight_decay": 1e30}}}
    result = run_plan(Plan.parse({"arms": arms, "seeds": 1, "train": shared}), tmp_path, jobs=1)
    assert "1 of the 1 runs of wild diverged" in result.warnings[0]


def test_a_repeated_seed_is_not_counted_twice(cli, done, tmp_path):
    assert "same settings and seed" in cli("compare", done[1], "--out", tmp_path).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "name what to compare"),
        (["missing.yaml"], "cannot read missing.yaml"),
        (["--resume"], "no comparison to resume"),
        (["--arch", "mamba,cheemz"], "did you mean 'cheems'"),
        (["--arch", "mamba,mamba"], "twice"),
        (["--arch", "mamba", "--data", "missing.txt"], "missing.txt"),
        (["--arch", "mamba", "--set", "seed=3"], "seeds decides it"),
        (["--arch", "mamba", "--seeds", "0"], "seeds"),
        (["--arch", "mamba", "--widen", "2"], "needs --learning-rates"),
        (["--vary", "batch.rowz=1,2"], "did you mean 'rows'"),
        (["--arch", "mamba", "--task", "needle", "--set", "batch.length=32"], "too short"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(cli, tmp_path, options, message):
    run = cli("compare", "--out", tmp_path / "out", *options)
    assert run.code == 2 and message in run.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [([[]], "a stage is a positive"), ([16, [0]], "not .0."), ([[16, 24]], "24 does not divide")],
)
def test_an_unsound_curriculum_is_refused(curriculum, message, tmp_path):
    task, shared = {"name": "mqar", "curriculum": curriculum}, MICRO | {"batch.length": 32}
    with pytest.raises(LongreachError, match=message):
        settle(Plan.parse({"arms": ["mamba"], "task": task, "train": shared}), tmp_path, "cpu")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/findings/*.yaml")), ids=lambda p: p.stem)
def test_the_findings_plans_are_sound(path, text, tmp_path):
    plan = load_plan(path, {}, {})
    entries = settle(plan if plan.task else plan.changed({}, {"data.path": text}), tmp_path, "cpu")
    assert len({entry.spec for entry in entries}) == len(plan.arms)
    assert max(plan.seeds, plan.search_seeds) == 3


def keys(data):
    """The paths of all keys in some JSON."""
    if isinstance(data, list):
        return {key for item in data for key in keys(item)}
    entries = data.items() if isinstance(data, dict) else ()
    return {f"{name}.{inner}" for name, value in entries for inner in keys(value) or [""]}


def test_version_1_files_still_open(done, tmp_path):
    samples = ROOT / "tests" / "samples" / "comparison-v1"
    assert list(saved_plan(samples).arms) == ["transformer", "mamba"]
    assert saved_plan(samples).widen == 0
    folder = shutil.copytree(done[0].groups[0].runs[0].folder, tmp_path / "run")
    shutil.copy(samples / "trial.json", folder)
    assert read_run(folder).score == 0.75
    first, now = (json.loads((where / "results.json").read_text()) for where in (samples, done[1]))
    assert keys(first) <= keys(now)


def test_a_version_2_plan_still_opens():
    plan = saved_plan(ROOT / "tests" / "samples" / "comparison-v2")
    assert (plan.widen, plan.task.curriculum) == (2, (16, 32))
