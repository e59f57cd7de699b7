"""`longreach compare`: which architecture is better on this text, with error bars."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from longreach.cli.common import (
    DeviceOverride,
    JsonOption,
    TokenizerOption,
    print_json,
    stderr,
    stdout,
)
from longreach.cli.plugins import command_line, load_plugins, plugin_paths
from longreach.cli.values import given, items, numbers, parse_settings, tune_heap
from longreach.errors import LongreachError

if TYPE_CHECKING:
    from longreach.evals.compare import Comparison


def command(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for the runs, results and report.")],
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PLAN.yaml | RUN...]", help="A plan, or finished runs."),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="Presets or architecture files, between commas.")
    ] = None,
    vary: Annotated[
        str | None, typer.Option(metavar="KEY=A,B", help="Compare the values of one setting.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="tiny, small or a count. Several fit a scaling law.")
    ] = None,
    match: Annotated[
        str | None, typer.Option(help="parameters or flops. [default: parameters]")
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="Runs of each arm. [default: 3]")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps of each run.")] = None,
    data: Annotated[str | None, typer.Option(help="Text, or a task's haystack.")] = None,
    task: Annotated[
        str | None, typer.Option(help="Train and test on a generated task, not on text.")
    ] = None,
    tokenizer: TokenizerOption = None,
    objective: Annotated[str | None, typer.Option(help="ar or diffusion.")] = None,
    learning_rates: Annotated[
        str | None, typer.Option(help="Rates for every arm to try first, such as 1e-3,3e-3,1e-2.")
    ] = None,
    widen: Annotated[
        int | None,
        typer.Option(help="Rates that a search may add while its best is at an end. [default: 4]"),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of the run config, for all arms."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Runs at once, sharing the GPU or the cores.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue under the plan saved in --out.")
    ] = False,
    device: DeviceOverride = None,
    as_json: JsonOption = False,
) -> None:
    """Train architectures on equal terms over several seeds, and report how they differ.

    The same command continues an interrupted comparison.
    """
    from longreach.evals.compare import compare_runs, load_plan, run_plan, saved_plan

    options = {
        "steps": steps,
        "data.path": None if task else data,
        "tokenizer": tokenizer,
        "objective": objective,
        "system.device": device,
    }
    shared = given(options) | parse_settings(settings)
    changes = given(
        {
            "arms": _arms(arch, vary, shared),
            "sizes": size and items(size, "--size"),
            "match": match,
            "seeds": seeds,
            "task": task and {"name": task, "haystack": data},
            "learning_rates": learning_rates and numbers(learning_rates, "--learning-rates"),
            "widen": widen,
        }
    )
    paths, out = [path.expanduser() for path in sources or []], out.expanduser()
    file = paths[0] if len(paths) == 1 and not paths[0].is_dir() else None
    if paths and file is None:
        if changes or shared or jobs or resume:
            raise LongreachError("finished runs are compared as they are: give only them and --out")
        comparison = compare_runs(paths, out, command_line(context))
    else:
        if file is not None or "arms" in changes:
            plan = load_plan(file, changes, shared)
        elif resume:
            plan = saved_plan(out).changed(changes, shared)
        else:
            raise LongreachError(
                "name what to compare: --arch a,b, --vary, a plan or finished runs"
            )
        if widen is not None and not plan.learning_rates:
            raise LongreachError("--widen needs --learning-rates, the search to widen")
        prepare = partial(_prepare_process, plugin_paths(context), plan.device)
        note, program = partial(stderr.print, soft_wrap=True), command_line(context)
        prepare()
        try:
            comparison = run_plan(
                plan, out, jobs=jobs, note=note, prepare_worker=prepare, program=program
            )
        except KeyboardInterrupt:
            note("interrupted; the same command continues the comparison")
            raise
    if as_json:
        print_json(comparison.as_json())
    else:
        _show(context, comparison, out)


def _prepare_process(plugins: list[str], device: str) -> None:
    load_plugins(plugins)
    tune_heap(device)


def _arms(arch: str | None, vary: str | None, shared: dict[str, Any]) -> dict[str, Any] | None:
    """Every architecture with every value of the setting, as in `sambay model.window=16`."""
    from longreach.train.config import DEFAULT_ARCH

    if arch is None and vary is None:
        return None
    key, equals, listed = (vary or "").partition("=")
    if vary is not None and not equals:
        raise LongreachError(f"--vary needs key=a,b as in model.window=16,64; got {vary!r}")
    if arch is None and not {"arch", "init"} & {key, *shared}:
        arch = DEFAULT_ARCH
    axes = []  # Each lists its choices, as a name with the settings that it stands for.
    if arch is not None:
        axes.append([(name, {"arch": name}) for name in items(arch, "--arch")])
    if vary is not None:
        assignments = [f"{key}={value}" for value in items(listed, "--vary")]
        axes.append([(text, parse_settings([text])) for text in assignments])
    arms: dict[str, Any] = {}
    for choices in product(*axes):
        if (name := " ".join(name for name, _ in choices)) in arms:
            raise LongreachError("--arch or --vary has an entry twice")
        arms[name] = {k: value for _, own in choices for k, value in own.items()}
    return arms


def _show(context: typer.Context, comparison: "Comparison", out: Path) -> None:
    metric, table = comparison.metric, Table(box=None, pad_edge=False)
    table.add_column("arm", overflow="fold")
    table.add_column(metric.label, justify="right", max_width=13)  # Wrapped, to leave names whole.
    for heading in ("95% interval", "parameters", "tokens/s"):
        table.add_column(heading, justify="right")
    for group in comparison.ranked:
        score, speed = group.score, group.speed
        table.add_row(
            group.name,
            "≤ " * group.upper_bound + metric.shown(score.mean) if score else "diverged",
            metric.interval(score) if score else "",
            f"{group.runs[0].identity.spec.parameter_count():,}",
            f"{speed.mean:,.0f}" if speed else "",
        )
    stdout.print(table)
    warnings = [f"Warning: {text}" for text in comparison.warnings]
    written = f"Report: {out / 'report.html'}; its figures as PDF and PNG: {out / 'plots'}"
    for line in ["", *comparison.conclusions, *warnings, written]:
        stdout.print(line, soft_wrap=True)
    best = min(comparison.groups, key=lambda group: metric.badness(group.score))
    if best.scored and (run := best.scored[0]).trial.task is None:
        steps = 10 * run.config.budget.steps
        longer = command_line(context, "train", "--from", run.folder, "--steps", steps)
        stdout.print(f"To train {best.name} longer: {longer}", soft_wrap=True)
