"""`longreach generate`: continue a prompt, or hold a conversation."""

import sys
import time
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    JsonOption,
    ModelArgument,
    QuantizeOption,
    print_json,
    stdout,
)
from longreach.cli.values import given
from longreach.errors import LongreachError

if TYPE_CHECKING:
    from longreach.api import Model
    from longreach.engine import Sampling


def _option(help: str, *names: str, metavar: str | None = None) -> object:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def command(
    source: ModelArgument,
    prompt: Annotated[str | None, _option("The text to continue.", "--prompt", "-p")] = None,
    prompt_file: Annotated[Path | None, _option("A text file with the prompt; - is stdin.")] = None,
    max_tokens: Annotated[
        int | None, _option("The most new tokens. [default: 128; 512 with --chat]")
    ] = None,
    temperature: Annotated[float | None, _option("0 is greedy. [default: 1]")] = None,
    top_k: Annotated[int | None, _option("Sample among the k likeliest tokens.")] = None,
    top_p: Annotated[float | None, _option("Sample among the likeliest of this mass.")] = None,
    min_p: Annotated[float | None, _option("Drop tokens below this share of the best.")] = None,
    presence_penalty: Annotated[
        float | None, _option("Lower the logit of a token already written by this.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _option("Lower it by this for each time that it was written.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, _option("Divide the logits of the prompt's and output's tokens by this.")
    ] = None,
    min_tokens: Annotated[int | None, _option("Do not stop before this many tokens.")] = None,
    json_schema: Annotated[
        str | None, _option("Write JSON that fits this schema.", metavar="JSON|FILE")
    ] = None,
    grammar: Annotated[Path | None, _option("Write text that fits this Lark grammar.")] = None,
    seed: Annotated[int | None, _option("The same seed gives the same text.")] = None,
    stop: Annotated[list[str] | None, _option("End before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _option("Go on past the end of a text.", "--ignore-eos")] = False,
    logprobs: Annotated[
        int | None, _option("With --json: log-probabilities, and this many alternatives.")
    ] = None,
    steps: Annotated[int | None, _option("Diffusion: steps a block. [default: half]")] = None,
    unmasking: Annotated[
        str | None, _option("Diffusion: confidence (the default), random or threshold.")
    ] = None,
    threshold: Annotated[
        float | None, _option("Diffusion: reveal every token this likely. [default: 0.9]")
    ] = None,
    draft: Annotated[
        str | None, _option("Speculate, from n-grams or a smaller model.", metavar="ngram|MODEL")
    ] = None,
    draft_tokens: Annotated[int | None, _option("Tokens drafted a pass. [default: 4]")] = None,
    chat: Annotated[bool, _option("Converse, through the chat template.", "--chat")] = False,
    system: Annotated[str | None, _option("With --chat: the system message.")] = None,
    ntk_factor: Annotated[
        float | None, _option("Stretch RoPE's context by this factor, with no training.")
    ] = None,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a prompt, and stream the text. A checkpoint's own settings replace the defaults."""
    for name, value, needed, present in (
        ("--system", system, "--chat", chat),
        ("--logprobs", logprobs, "--json", as_json),
        ("--draft-tokens", draft_tokens, "--draft", draft),
    ):
        if value is not None and not present:
            raise LongreachError(f"{name} needs {needed}")
    if chat and logprobs is not None:
        raise LongreachError("--logprobs does not work with --chat")
    if prompt_file is not None:
        if prompt is not None:
            raise LongreachError("give --prompt or --prompt-file, not both")
        prompt = _read(prompt_file)
    if json_schema and not json_schema.lstrip().startswith("{"):
        json_schema = _read(Path(json_schema))

    from longreach.cli.loading import load_with_draft
    from longreach.engine import Sampling

    settings: dict[str, Any] = {
        "max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p,
        "min_p": min_p, "seed": seed, "stop": stop, "ignore_eos": ignore_eos, "logprobs": logprobs,
        "presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty, "min_tokens": min_tokens,
        "json_schema": json_schema, "grammar": grammar and _read(grammar),
        "steps": steps, "threshold": threshold,
        "unmasking": unmasking or (None if threshold is None else "threshold"),
    }  # fmt: skip
    settings = given(settings)
    # Checked before the model loads, and in the names of the flags.
    Sampling.parse(settings, lambda place: f"--{place[0]}".replace("_", "-") if place else "")
    model, drafter = load_with_draft(source, draft, device, dtype, quantize, settings, ntk_factor)
    sampling = model.sampling(**settings)
    options = given({"draft": drafter, "draft_tokens": draft_tokens})
    if chat:
        from longreach.cli.chat import converse

        converse(model, sampling, prompt, system, None if as_json else _write, **options)
    elif as_json:
        print_json(_result(model, prompt or "", sampling, **options))
    elif model.spec.block_size > 1 and stdout.is_terminal:
        from longreach.cli.denoising import show

        show(model.events([prompt or ""], sampling, watch=True, **options), model.tokenizer)
    else:
        for piece in model.generate(prompt or "", stream=True, **settings, **options):
            _write(piece)
        print()


def _result(model: "Model", prompt: str, sampling: "Sampling", **options: Any) -> dict[str, Any]:
    ids, began = model.tokenizer.encode_prompt(prompt), time.perf_counter()
    [completion] = model.complete([ids], sampling, **options)
    result: dict[str, Any] = {
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish,
        "prompt_tokens": len(ids),
        "seconds": time.perf_counter() - began,
    }
    if sampling.logprobs is not None:
        result["logprobs"] = [entry._asdict() for entry in completion.logprobs]
    return result


def _read(path: Path) -> str:
    """The text as training would read it, whatever its line endings and byte order mark."""
    from longreach.data.files import TextFile, open_bytes

    stdin = str(path) == "-"
    with nullcontext(cast(BufferedReader, sys.stdin.buffer)) if stdin else open_bytes(path) as raw:
        text = TextFile(path, raw, None).read()
    if not text:
        raise LongreachError(f"{path} is empty")
    return text


def _write(piece: str) -> None:
    print(piece, end="", flush=True)
