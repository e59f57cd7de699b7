import json
from math import exp, log

import pytest
import torch

from longreach import LongreachError, perplexity
from longreach.evals.perplexity import measure_perplexity
from longreach.objectives import likelihoods
from tests.models import micro_model

DOCUMENTS = ["Ünïcode takes more bytes than characters. " * 2, "x", "A second, shorter text."]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    micro_model("transformer").save(folder / "model")
    (folder / "model" / "config.yaml").write_text("batch: 32")  # Not a run's, so not read.
    (folder / "text.txt").write_text(DOCUMENTS[0], encoding="utf-8")
    return folder / "model", folder / "text.txt"


def nats_by_window(model, documents, context):
    for text in documents:
        ids = torch.tensor([256, *text.encode()])
        for start in range(0, len(ids) - 1, context):
            window = ids[start : start + context + 1]
            logits = model(window[None, :-1])[0].detach()
            yield torch.nn.functional.cross_entropy(logits, window[1:], reduction="none")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_every_token_is_predicted_once_from_its_window(batch_size):
    model = micro_model("sambay")
    windows = list(nats_by_window(model, DOCUMENTS, 24))
    result = measure_perplexity(model, DOCUMENTS, 24, batch_size=batch_size)
    assert result.tokens == result.bytes == len("".join(DOCUMENTS).encode())
    assert result.loss.mean == pytest.approx(torch.cat(windows).mean().item(), rel=1e-5)
    assert [(s.first, s.last) for s in result.by_position] == [(1, 8), (9, 16), (17, 24)]
    late = torch.cat([nats[16:] for nats in windows])
    assert result.by_position[2].tokens == len(late)
    assert result.by_position[2].loss.mean == pytest.approx(late.mean().item(), rel=1e-5)


def test_python_scores_a_text_or_several_documents():
    model = micro_model("transformer")
    for texts, documents in ((DOCUMENTS[0], DOCUMENTS[:1]), (iter(DOCUMENTS), DOCUMENTS)):
        nats = torch.cat(list(nats_by_window(model, documents, 24))).mean().item()
        assert perplexity(model, texts, 24).bits_per_byte.mean == pytest.approx(nats / log(2))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model": "runs/a"}, "expected a Model"),
        ({"texts": [b"bytes"]}, "must be a string"),
        ({"texts": 3}, "must be a string"),
        ({"texts": []}, "no text"),
        ({"context": 0}, "context must be"),
    ],
)
def test_python_refuses_what_it_cannot_score(wrong, message):
    with pytest.raises(LongreachError, match=message):
        perplexity(**{"model": micro_model("transformer"), "texts": "a text"} | wrong)


def test_diffusion_gives_its_bound_at_any_batch_size():
    model = micro_model("diffusion-attention")
    alone, batched = (measure_perplexity(model, DOCUMENTS, 16, batch_size=n) for n in (1, 4))
    assert alone.upper_bound
    assert alone.loss.mean == pytest.approx(batched.loss.mean, rel=1e-5)
    text = DOCUMENTS[2]
    (sampled,) = likelihoods(model.network, [([], list(text.encode()))], samples=64)
    bound = measure_perplexity(model, [text], 24, draws=48)
    assert bound.loss.mean == pytest.approx(-sampled.log_probs.mean(), rel=0.03)


def test_the_command_gives_bits_per_byte_and_a_plot(cli, saved, tmp_path):
    model, text = saved
    run = cli(
        "eval", model, "--data", text, "--context", 32, "--json", "--plot", tmp_path / "p.png"
    )
    loss = torch.cat(list(nats_by_window(micro_model("transformer"), DOCUMENTS[:1], 32))).mean()
    figures = json.loads(run.out)
    assert figures["bits_per_byte"] == pytest.approx(loss.item() / log(2), rel=1e-5)
    assert figures["perplexity"] == pytest.approx(exp(loss), rel=1e-4)
    assert figures["bits_per_byte_stderr"] > 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "10 tokens" in cli("eval", model, "--data", text, "--max-tokens", 10).out


def test_rope_can_be_stretched_for_a_measurement(cli, saved):
    command = ["eval", saved[0], "--data", saved[1], "--json", "--ntk-factor"]
    plain, stretched = (json.loads(cli(*command, factor).out)["loss"] for factor in (1, 8))
    assert plain != stretched


def test_a_judge_scores_the_samples(cli, saved, tmp_path):
    model, _ = saved
    options = ["--task", "gen-ppl", "--judge", model, "--samples", 3, "--set", "max_tokens=12"]
    one, many = (
        json.loads(cli("eval", model, *options, "--json", *more).out)
        for more in (["--batch-size", 1], ["--plot", tmp_path / "judged.svg"])
    )
    assert (tmp_path / "judged.svg").stat().st_size
    assert one["texts"] == many["texts"]
    assert len(set(one["texts"])) == 3
    loss = torch.cat(list(nats_by_window(micro_model("transformer"), one["texts"], 1024))).mean()
    assert one["perplexity"] == pytest.approx(exp(loss), rel=1e-4)


def test_passkey_is_mapped_by_length_and_depth(cli, saved, tmp_path):
    options = ["--task", "passkey", "--lengths", "80,128", "--samples", 1, "--data", saved[1]]
    run = cli("eval", saved[0], *options, "--json", "--plot", tmp_path / "map.svg")
    cells = json.loads(run.out)["cells"]
    assert [(c["length"], c["depth"]) for c in cells[4:6]] == [(80, 1), (128, 0)]
    assert (tmp_path / "map.svg").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "ppl needs --data"),
        (["--data", "missing.txt"], "missing.txt"),
        (["--task", "passkey", "--field", "x"], "how to read --data, which is not given"),
        (["--task", "paskey"], "did you mean 'passkey'"),
        (["--task", "mqar", "--judge", "x"], "--judge does not apply to mqar"),
        (["--task", "mqar", "--lengths", "1,024x"], "count of tokens"),
        (["--task", "mqar", "--set", "vocab_size=9000"], "the model's end at 256"),
        (["--task", "mqar", "--plot", "plot.txt"], ".png"),
        (["--task", "harness"], "needs --tasks"),
    ],
)
def test_mistakes_get_one_message(cli, saved, options, message):
    run = cli("eval", saved[0], *options)
    assert (run.code, run.out) == (2, "")
    assert message in run.err
