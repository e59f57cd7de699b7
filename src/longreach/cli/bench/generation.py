"""`longreach bench generate`: a trained model on real text."""

from typing import Annotated, Any

import typer
from rich.table import Table

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    JsonOption,
    ModelArgument,
    QuantizeOption,
    print_json,
    stderr,
    stdout,
)


def generate(
    source: ModelArgument,
    batch: Annotated[int, typer.Option(min=1, help="Requests at once in the crowd.")] = 32,
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of a reply.")] = 256,
    draft: Annotated[
        str | None, typer.Option(metavar="ngram|MODEL", help="Time these drafts instead.")
    ] = None,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time a repeated call, and a crowd with and without a JSON schema; or else drafts."""
    from longreach.bench import generation, timing
    from longreach.cli.loading import load_with_draft

    model, drafter = load_with_draft(source, draft, device, dtype, quantize)
    result: dict[str, Any]
    with stderr.status("Generating"):
        if draft is None:
            result = generation.repeated_call(model) | generation.crowd(model, batch, max_tokens)
        else:
            result = generation.drafts(model, drafter, max_tokens)
    if as_json:
        print_json({"hardware": timing.hardware(model.device), **result})
        return
    rows: dict[str, Any] = {name: own if draft else {"value": own} for name, own in result.items()}
    table = Table("", *next(iter(rows.values())), box=None, title=timing.hardware(model.device))
    for name, row in rows.items():
        cells = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in row.values())
        table.add_row(name.replace("_", " "), *cells)
    stdout.print(table)
