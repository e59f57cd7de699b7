"""`longreach doctor`."""

import platform
from dataclasses import asdict
from importlib import metadata

import typer
from rich.table import Table
from rich.text import Text

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    JsonOption,
    QuantizeOption,
    print_json,
    stderr,
    stdout,
)
from longreach.cli.values import placement


def command(
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which backend each operation gets and why, and check its numbers.

    Each is compared with its float64 reference. Exits 1 if a check fails.
    """
    from longreach import __version__, doctor
    from longreach.bench.timing import hardware

    place, precision = placement(device, dtype)
    dtype_name = str(precision).removeprefix("torch.")
    versions = {"longreach": __version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("triton", "numba")}
    reason = doctor.reason(place, precision)
    with stderr.status("Checking operations; the first time, this compiles them"):
        findings = list(doctor.examine(place, precision, bool(quantize)))
    passed = all(finding.passed for finding in findings)
    if as_json:
        machine = {"hardware": hardware(place), "dtype": dtype_name, "versions": versions}
        operations = [asdict(finding) for finding in findings]
        print_json(machine | {"reason": reason, "operations": operations, "passed": passed})
    else:
        stdout.print(", ".join(f"{name} {version}" for name, version in versions.items()))
        stdout.print(f"{hardware(place)}, {dtype_name}\n{reason}\n")
        table = Table("operation", "backend", "error", "check", box=None)
        for finding in findings:
            verdict = Text("ok", "green") if finding.passed else Text("FAILED", "red")
            error = finding.failure or f"{finding.error:.1e}"
            table.add_row(finding.operation, finding.backend, error, verdict)
        stdout.print(table)
    if not passed:
        raise typer.Exit(1)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
