"""`longreach serve`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    ModelArgument,
    QuantizeOption,
    print_note,
    stderr,
)
from longreach.cli.values import token_count
from longreach.errors import LongreachError
from longreach.serve.protocol import Limits

if TYPE_CHECKING:
    from longreach.api.model import Draft, Model
    from longreach.engine import Engine

_DEFAULT = Limits()


def command(
    source: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    name: Annotated[str | None, typer.Option(help="The model's id. [default: MODEL]")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="LONGREACH_API_KEY", help="Required of clients, if set.")
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Sequences that run at once.")] = 32,
    max_context: Annotated[
        str | None,
        typer.Option(help="Tokens of a prompt and its output, such as 64k. [default: what fits]"),
    ] = None,
    cache_gb: Annotated[
        float | None, typer.Option(min=0.001, max=1e5, help="The cache's memory. [default: spare]")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Sequences that wait.")
    ] = _DEFAULT.max_queue,
    max_choices: Annotated[
        int, typer.Option(min=1, help="n × prompts in a request.")
    ] = _DEFAULT.max_choices,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="The size of a request.")
    ] = _DEFAULT.max_body_bytes,
    reply_tokens: Annotated[
        int, typer.Option(min=1, help="A chat reply's limit, if its request sets none.")
    ] = _DEFAULT.reply_tokens,
    client_timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, help="Seconds to send a request, or to stall.")
    ] = _DEFAULT.client_timeout,
    drain_timeout: Annotated[
        float, typer.Option(min=1, max=1e6, help="Seconds that open requests get after SIGTERM.")
    ] = _DEFAULT.drain_timeout,
    draft: Annotated[
        str | None, typer.Option(metavar="ngram|MODEL", help="Decode speculatively.")
    ] = None,
    prefix_reuse: Annotated[
        bool, typer.Option(help="Save prefixes of prompts, for later requests to start from.")
    ] = True,
    separate_reasoning: Annotated[
        bool,
        typer.Option("--separate-reasoning", help="Return thoughts apart, as reasoning_content."),
    ] = False,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let its web pages call the server. May repeat."),
    ] = None,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
) -> None:
    """Serve a model through OpenAI's HTTP API."""
    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise LongreachError("--api-key must be ASCII, not empty, and without spaces at its ends")
    for origin in (origins := cors_origin or []):
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\sA-Z]+", origin):
            raise LongreachError(
                "--cors-origin must be * or as a browser sends it, such as http://localhost:3000, "
                f"in lower case and with no path; got {origin!r}"
            )
    context = None if max_context is None else token_count(max_context, "--max-context")
    limits = Limits(
        max_body_bytes=max_body_bytes,
        max_choices=max_choices,
        max_queue=max_queue,
        reply_tokens=reply_tokens,
        client_timeout=client_timeout,
        drain_timeout=drain_timeout,
    )

    from longreach.cli.loading import load_with_draft
    from longreach.serve.server import Server, Service, listen, url_of

    with listen(host, port) as listener:
        url = url_of(listener)
        model, drafter = load_with_draft(source, draft, device, dtype, quantize)
        engine = _engine(model, drafter, max_batch, context, cache_gb, prefix_reuse)
        if context is None and (stated := model.stated_context) and stated < engine.max_context:
            print_note(
                f"{source} states a context of {stated:,} tokens, and may answer longer "
                f"prompts badly; --max-context {stated} refuses them"
            )
        service = Service(model, engine, name or source, limits, separate_reasoning)
        for note in service.chats.notes():
            print_note(note)
        stderr.print(
            f"Listening on {url}; warming up {service.name} on {model.device}", soft_wrap=True
        )
        ready = f"Ready at {url}/v1: {_capacity(engine)}"
        server = Server(service, listener, api_key, origins)
        server.run(lambda: stderr.print(ready, soft_wrap=True))


def _engine(
    model: "Model",
    draft: "Draft",
    max_batch: int,
    max_context: int | None,
    cache_gb: float | None,
    prefix_reuse: bool,
) -> "Engine":
    """The engine, with a note wherever memory falls short of what the flags ask."""
    import torch

    from longreach.checkpoint.memory import free_bytes

    free_gb = free_bytes(model.device) / 1e9
    free = f"{model.device} has {free_gb:,.1f} GB free beside the weights"
    try:
        engine = model.engine(
            draft,
            max_batch=max_batch,
            max_context=max_context,
            memory=None if cache_gb is None else int(cache_gb * 1e9),
            snapshots=None if prefix_reuse else 0,
        )
    except torch.OutOfMemoryError:
        raise LongreachError(f"the cache does not fit: {free}; set --cache-gb below that") from None
    if cache_gb is not None and cache_gb > free_gb:
        print_note(f"--cache-gb is {cache_gb:g}, but {free}; memory may run out as the cache fills")
    if (batch := engine.budget.max_batch) < max_batch:
        print_note(
            f"the cache lowers --max-batch from {max_batch} to {batch}; --cache-gb sets its size"
        )
    return engine


def _capacity(engine: "Engine") -> str:
    """Sequences share the cache's pages, so not all of them can be the longest at once."""
    from longreach.state.cache import PAGE_SIZE

    budget, held = engine.budget, []
    if pages := engine.statistics().pages:
        held.append(f"{pages * PAGE_SIZE:,} tokens in all")
    if engine.spec.slot_bytes():
        held.append(f"{budget.snapshots + budget.host_snapshots:,} idle states")
    running = f"{budget.max_batch} sequences at once, each up to {budget.max_context:,} tokens"
    return f"{running}; the cache holds {' and '.join(held)}" if held else running
