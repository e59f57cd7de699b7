"""`longreach bench`: one subcommand a module."""

from importlib import import_module

import typer

BENCHMARKS: list[str] = [
    "experts",
    "kernels",
    "train",
    "cpu",
    "decode",
    "serve",
    "coordinates",
]

command = typer.Typer(help="Measure speed and memory.", no_args_is_help=True)
for _name in BENCHMARKS:
    command.command(_name)(import_module(f"longreach.cli.bench.{_name}").command)
