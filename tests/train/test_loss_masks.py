"""A corpus's loss mask, from its writer through packing to the loss."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import longreach
from longreach import LongreachError
from longreach.data import Corpus, prepare
from longreach.data.corpus import CorpusWriter
from longreach.data.packing import ShuffledRows, whole
from longreach.objectives import objective_for
from longreach.text import ByteTokenizer
from longreach.train import Observer, train
from longreach.train.sources import corpus_batches
from tests.train.runs import column, hybrid, micro_config

SAMPLES = Path(__file__).parents[1] / "samples"
DOCUMENTS = [["one?", "RED", "two?", "BLUE"], ["FISH"], ["a longer question, unanswered"]] * 3
FORMS = [("ar", "all-blocks"), ("diffusion", "all-blocks"), ("diffusion", "single-frontier")]


def masked(folder, documents=DOCUMENTS, scored=str.isupper):
    """By default capitals are scored, and so is the end of a document that follows one."""
    folder.mkdir()
    writer = CorpusWriter(folder, ByteTokenizer())
    for parts in documents:
        for number, part in enumerate(parts, 1):
            ids = np.frombuffer(part.encode(), np.uint8)
            writer.add(ids, len(ids), number == len(parts), scored(part))
        writer.flush()
    writer.finish("turns")
    return Corpus(folder)


def is_capital(ids):
    return (ids >= ord("A")) & (ids <= ord("Z"))


def expected_flags(corpus):
    ids = corpus.read(-1, corpus.manifest.tokens)
    return is_capital(ids[1:]) | ((ids[1:] == 256) & is_capital(ids[:-1]))


def test_the_second_format_keeps_its_mask_and_the_first_scores_everything(tmp_path):
    corpus, old = Corpus(SAMPLES / "corpus-v2"), Corpus(SAMPLES / "corpus-v1")
    assert corpus.manifest == masked(tmp_path / "again").manifest
    assert corpus.scored(5, 60).tolist() == expected_flags(corpus)[5:60].tolist()
    assert old.scored(0, old.manifest.tokens).all()
    (shutil.copytree(corpus.folder, tmp_path / "damaged") / "mask.bin").unlink()
    with pytest.raises(LongreachError, match=r"mask\.bin has 0 of its"):
        Corpus(tmp_path / "damaged")


def test_only_a_mask_changes_the_first_formats_fingerprint(tmp_path):
    old = Corpus(SAMPLES / "corpus-v1")
    texts = list(whole(old).texts())
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
    again = prepare(tmp_path / "a.jsonl", tmp_path / "again", ByteTokenizer())
    other = masked(tmp_path / "masked", [[text] for text in texts], lambda text: "0" in text)
    assert old.manifest.fingerprint == again.manifest.fingerprint != other.manifest.fingerprint


@pytest.mark.parametrize("prefix", [(), (1, 2)])
@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_packed_rows_weigh_only_the_scored_tokens(kind, form, prefix):
    corpus, tokenizer = Corpus(SAMPLES / "corpus-v2"), ByteTokenizer()
    tokenizer.prefix_ids = prefix
    objective, flags = objective_for(hybrid(kind), 256, form), expected_flags(corpus)
    rows = ShuffledRows(whole(corpus), 12, seed=0)
    batches = corpus_batches(lambda n: (corpus, rows(n)), tokenizer, objective, seed=0)
    for row in range(2 * rows.per_epoch):
        batch, count = batches(range(row, row + 1)), sum(flags[a:b].sum() for a, b in rows(row))
        inputs = objective.collate(batch, torch.device("cpu"))
        targets = inputs.targets[inputs.weights > 0]
        assert objective.target_count(batch) == count and bool(len(targets)) == bool(count)
        assert (is_capital(targets) | (targets == 256)).all()


def test_the_held_out_loss_is_of_the_scored_tokens_and_their_bytes(tmp_path):
    held = masked(tmp_path / "held", DOCUMENTS[:1])
    config = micro_config(SAMPLES / "corpus-v2", steps=2, data__validation=str(held.folder))
    found = train(config, tmp_path / "run").held_out
    ids = torch.from_numpy(held.read(-1, held.manifest.tokens))
    logits = longreach.load(tmp_path / "run")(ids[None, :-1])[0]
    nats = F.cross_entropy(logits, ids[1:], reduction="none")[expected_flags(held)].sum().item()
    assert (found.tokens, found.bytes) == (len("REDBLUE") + 1, len("REDBLUE"))
    assert (found.loss, found.bits_per_byte) == pytest.approx((nats / 8, nats / 7 / math.log(2)))


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_a_run_passes_rows_that_score_nothing_and_says_if_no_held_out_one_does(
    tmp_path, kind, form
):
    held, notes, observer = masked(tmp_path / "held", [["unscored"]]), [], Observer()
    observer.note = notes.append
    settings = {"batch__rows": 1, "diffusion__form": form, "data__validation": str(held.folder)}
    config = micro_config(SAMPLES / "corpus-v2", kind, steps=11, **settings)
    assert train(config, tmp_path / "run", observer=observer).held_out is None
    losses = column(tmp_path / "run", "loss")
    assert min(losses) == 0 < max(losses)
    assert "no held-out loss" in notes[-1]
