"""`longreach bench`: each subcommand is a function of its name."""

import typer

from longreach.cli.bench.generation import generate
from longreach.cli.bench.inference import cpu, decode, serve
from longreach.cli.bench.operations import experts, kernels
from longreach.cli.bench.training import coordinates, train

command = typer.Typer(help="Measure speed and memory.", no_args_is_help=True)
for _benchmark in (experts, kernels, train, cpu, decode, generate, serve, coordinates):
    command.command()(_benchmark)
