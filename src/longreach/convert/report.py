"""What a conversion lost and gained: the student beside its teacher, as a table and a page."""

from collections.abc import Mapping
from math import exp
from pathlib import Path
from typing import Literal, cast

from longreach.api import Model
from longreach.bench.decoding import DecodingBench, Method
from longreach.bench.timing import copy_bandwidth, hardware
from longreach.convert.config import ConvertConfig
from longreach.data.packing import Part, spaced_rows
from longreach.data.stored import write_page, write_record
from longreach.errors import LongreachError
from longreach.evals.divergence import measure_divergence
from longreach.evals.solver import ModelSolver, check_grid, measure_accuracy
from longreach.evals.tasks import Materials, task_named
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.text import Tokenizer

OWN_TEXT = "the teacher's own text"

_QUESTIONS = (
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that adds two numbers.",
)
_OPENINGS = ("The capital of France is", "The sky is blue because", "def add(a, b):")
_SAMPLE_TOKENS = 64
_PASSKEY = task_named("passkey", {"cued": True})


class TextScore(Record):
    """Nats a token on one held-out text. Under diffusion `loss` is an upper bound."""

    kl: float
    kl_stderr: float | None
    loss: float
    teacher_loss: float
    tokens: int


class Speed(Record):
    batch: int
    tokens_per_second: float


class Side(Record):
    """One model. `passkey` is its accuracy by length; `speeds` are at batch 1 and the largest."""

    name: str
    parameters: int
    mixers: tuple[str, ...]
    fixed_bytes: int
    bytes_per_token: int
    passkey: dict[int, float]
    speeds: tuple[Speed, ...]
    replies: tuple[str, ...]


class Report(Record):
    format: Literal["longreach-conversion-report"] = "longreach-conversion-report"
    version: Literal[1] = 1
    teacher: Side
    student: Side
    upper_bound: bool
    held_out: dict[str, TextScore]
    prompts: tuple[str, ...]
    passkeys: int
    context: int
    trained_tokens: int
    chosen: dict[str, tuple[int, ...]]
    hardware: str

    def table(self) -> list[tuple[str, str, str]]:
        """Rows of a label, the teacher's figure and the student's."""
        rows, sides = [], (self.teacher, self.student)
        for name, score in self.held_out.items():
            error = "" if score.kl_stderr is None else f" ± {score.kl_stderr:.3f}"
            ours, theirs = (f"{exp(min(x, 700)):,.2f}" for x in (score.loss, score.teacher_loss))
            rows.append((f"KL on {name}", "0", f"{score.kl:.3f}{error}"))
            rows.append((f"perplexity on {name}", theirs, "≤ " * self.upper_bound + ours))
        figures = {
            **{
                f"passkey at {length:,}": [f"{side.passkey[length]:.0%}" for side in sides]
                for length in self.teacher.passkey
            },
            "cache bytes a token": [f"{side.bytes_per_token:,}" for side in sides],
            f"cache MiB at {self.context:,}": [
                f"{(side.fixed_bytes + self.context * side.bytes_per_token) / 2**20:,.1f}"
                for side in sides
            ],
            f"tokens/s at {self.context:,} (batch)": [
                ", ".join(f"{s.tokens_per_second:,.0f} ({s.batch})" for s in side.speeds)
                or "out of memory"
                for side in sides
            ],
        }
        return rows + [(label, theirs, ours) for label, (theirs, ours) in figures.items()]

    def caveats(self) -> list[str]:
        notes = {
            "The student has only its first weights: it was not trained.": not self.trained_tokens,
            "Nothing was held out, so there is no KL or perplexity.": not self.held_out,
            "The only held-out text is the teacher's own, which flatters the student. Measure real "
            "text with longreach eval --task kl.": list(self.held_out) == [OWN_TEXT],
            "Under diffusion perplexity is an upper bound, and KL is that of a left-to-right "
            "reading. Speed is at two tokens a pass.": self.upper_bound,
        }
        return [note for note, applies in notes.items() if applies]


def check_report(config: ConvertConfig, tokenizer: Tokenizer) -> None:
    try:
        check_grid(_PASSKEY, Materials(tokenizer), config.report.passkey_lengths or (), ())
    except LongreachError as error:
        raise LongreachError(f"report.passkey_lengths: {error}") from None


def measure_report(
    student: Model, teacher: Model, config: ConvertConfig, held_out: Mapping[str, Part],
    chosen: Mapping[str, tuple[int, ...]],
) -> Report:  # fmt: skip
    rows, length = config.shape
    scores = {}
    for name, part in held_out.items():
        spans = spaced_rows(part, length, cast(int, config.report.tokens)) if part.tokens else []
        windows = [part.corpus.read(a, b).tolist() for row in spans for a, b in row if b - a > 1]
        if windows:
            found = measure_divergence(student, teacher, windows, batch_size=rows).as_json()
            scores[name] = {key: found[key] for key in TextScore.model_fields}
    chat = teacher.tokenizer.template is not None
    bandwidth = copy_bandwidth(teacher.device)
    return Report.parse(
        {
            "teacher": _side(str(config.teacher.model), teacher, config, bandwidth),
            "student": _side(student.spec.name, student, config, bandwidth),
            "upper_bound": student.spec.objective == "diffusion",
            "held_out": scores,
            "prompts": _QUESTIONS if chat else _OPENINGS,
            "passkeys": config.report.passkeys,
            "context": config.report.context,
            "trained_tokens": (config.steps or 0) * rows * length,
            "chosen": chosen,
            "hardware": f"{hardware(teacher.device)}, {str(teacher.dtype).removeprefix('torch.')}",
        }
    )


def _side(name: str, model: Model, config: ConvertConfig, bandwidth: float) -> Side:
    spec, tokenizer, settings = model.spec, model.tokenizer, config.report
    cells = measure_accuracy(
        ModelSolver(model, cast(int, settings.passkeys)),
        _PASSKEY,
        Materials(tokenizer),
        settings.passkey_lengths or (),
        samples=cast(int, settings.passkeys),
    )
    prompts = [tokenizer.encode_prompt(text) for text in _OPENINGS]
    if tokenizer.template:
        prompts = [tokenizer.encode_chat([{"role": "user", "content": q}]) for q in _QUESTIONS]
    replies = model.complete(prompts, model.sampling(max_tokens=_SAMPLE_TOKENS, temperature=0))
    model.release_engine()
    bench = DecodingBench(model.network, Method(steps=32, prefill=False), bandwidth)
    largest: list[Literal["max"]] = ["max"] if model.device.type == "cuda" else []
    *_, sweep = bench.sweep(name, False, [cast(int, settings.context)], [1, *largest])
    return Side(
        name=name,
        parameters=spec.parameter_count(),
        mixers=_mixers(spec),
        fixed_bytes=spec.slot_bytes(model.dtype.itemsize),
        bytes_per_token=spec.token_bytes(model.dtype.itemsize),
        passkey={cell.length: cell.accuracy.mean for cell in cells},
        speeds=tuple(
            Speed(batch=p.batch, tokens_per_second=p.tokens_per_second) for p in sweep.points
        ),
        replies=tuple(reply.text for reply in replies),
    )


def _mixers(spec: ModelSpec) -> tuple[str, ...]:
    return tuple(block.mixer.describe() if block.mixer else "none" for block in spec.blocks)


def write_report(report: Report, folder: Path) -> None:
    write_record(folder / "report.json", report)
    write_page(folder / "report.html", __package__, r=report)
