"""`longreach serve`."""

from typing import Annotated, Any

import typer

from longreach.cli.common import DeviceOption, DtypeOption, ModelArgument, stderr
from longreach.cli.values import token_count
from longreach.errors import LongreachError
from longreach.serve.protocol import Limits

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
        float, typer.Option(min=0.1, max=1e6, help="Seconds that a client may stall.")
    ] = _DEFAULT.client_timeout,
    drain_timeout: Annotated[
        float, typer.Option(min=1, max=1e6, help="Seconds that open requests get after SIGTERM.")
    ] = _DEFAULT.drain_timeout,
    draft: Annotated[
        str | None, typer.Option(metavar="ngram|MODEL", help="Decode speculatively.")
    ] = None,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
) -> None:
    """Serve a model through OpenAI's HTTP API."""
    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise LongreachError("--api-key must be ASCII, not empty, and without spaces at its ends")
    context = None if max_context is None else token_count(max_context, "--max-context")
    limits = Limits(
        max_body_bytes=max_body_bytes,
        max_choices=max_choices,
        max_queue=max_queue,
        reply_tokens=reply_tokens,
        client_timeout=client_timeout,
        drain_timeout=drain_timeout,
    )

    from longreach.api import load
    from longreach.interop import stated_context
    from longreach.serve.server import Server, Service, listen, url_of

    with listen(host, port) as listener:
        url, model = url_of(listener), load(source, device, dtype)
        drafter: Any = draft if draft in (None, "ngram") else load(draft, device, dtype)
        engine = model.engine(
            drafter,
            max_batch=max_batch,
            max_context=context,
            memory=None if cache_gb is None else int(cache_gb * 1e9),
        )
        if context is None and (stated := stated_context(source)) and stated < engine.max_context:
            stderr.print(
                f"note: {source} states a context of {stated:,} tokens, and may answer longer "
                f"prompts badly; --max-context {stated} refuses them",
                soft_wrap=True,
            )
        service = Service(model, engine, name or source, limits)
        stderr.print(
            f"Listening on {url}; warming up {service.name} on {model.device}", soft_wrap=True
        )
        ready = (
            f"Ready at {url}/v1: {engine.budget.max_batch} sequences at once, "
            f"each up to {engine.max_context:,} tokens"
        )
        Server(service, listener, api_key).run(lambda: stderr.print(ready, soft_wrap=True))
