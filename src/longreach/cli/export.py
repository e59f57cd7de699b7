"""`longreach export`: write a model as a checkpoint for transformers."""

from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import (
    JsonOption,
    ModelArgument,
    QuantizeOption,
    print_json,
    print_note,
    stdout,
)
from longreach.errors import LongreachError


def command(
    source: ModelArgument,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the checkpoint.")],
    format: Annotated[
        str,
        typer.Option(help="wrapper, a family such as llama, or auto: a family if one is exact."),
    ] = "auto",
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. [default: as stored]")
    ] = None,
    quantize: QuantizeOption = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or hub name. [default: the model's own]")
    ] = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Read the tensors of a pytorch_model.bin.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a model as a checkpoint for transformers.

    It gets the layout of a family that transformers has, or else that of Longreach's wrapper.
    With --quantize, it is a saved model that only Longreach opens.
    """
    if quantize and format != "auto":
        raise LongreachError(f"the format {format} cannot hold --quantize {quantize}; drop one")
    from longreach.api.model import read_model
    from longreach.checkpoint.weights import stored_dtype
    from longreach.data.stored import require_vacant
    from longreach.interop.export import export, plan_export
    from longreach.interop.loading import open_model
    from longreach.ops.placement import resolve_device, resolve_dtype

    out, cpu = out.expanduser(), resolve_device("cpu")
    require_vacant(out)
    weights, chosen = open_model(source, tokenizer=tokenizer, allow_pickle=allow_pickle)
    # A base's 16 bits would round away much of what adapters add.
    own = weights.adapters[-1].source if weights.adapters else weights.source
    precision = resolve_dtype(dtype or stored_dtype(own), cpu)
    if quantize:
        read_model(weights, chosen, cpu, precision, quantize).save(out)
        if as_json:
            print_json({"out": str(out), "format": quantize, "note": None})
        else:
            stdout.print(f"Wrote {out} in {quantize}, which only Longreach opens.", soft_wrap=True)
        return
    if weights.quantization:
        raise LongreachError(
            f"{source} is quantised, and transformers cannot open that; export the original"
        )
    plan = plan_export(weights.spec, format)
    export(weights.network(cpu, precision), chosen, out, plan, weights.context)
    if as_json:
        print_json({"out": str(out), "format": plan.format, "note": plan.note})
        return
    if plan.note:
        print_note(plan.note)
    stdout.print(f"Wrote {out} in the {plan.format} format.", soft_wrap=True)
    if not plan.family or not plan.family.caveat():
        trust = "" if plan.family else ", trust_remote_code=True"
        usage = f"  AutoModelForCausalLM.from_pretrained({str(out)!r}{trust})"
        stdout.print(usage, soft_wrap=True)
