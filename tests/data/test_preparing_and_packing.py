import json
import random
import shutil
import tracemalloc
import zlib
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import tokenizers

from longreach import LongreachError
from longreach.data import Corpus, Reading, documents, preparation, prepare, read_documents
from longreach.data.packing import ShuffledRows, shuffled, spaced_rows, split, whole
from longreach.data.preparation import tokenizer_for
from longreach.data.stored import new_folder
from longreach.text import ByteTokenizer, SubwordTokenizer, load_tokenizer
from tests.text.folders import tokenizer_folder

SAMPLE = Path(__file__).parents[1] / "samples" / "corpus-v1"
ENGLISH = max(read_documents("python-docs"), key=len)[:20_000]


def corpus_of(folder, texts, tokenizer=None, **options):
    folder.mkdir(exist_ok=True)
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return prepare(folder / "a.jsonl", folder / "corpus", tokenizer or ByteTokenizer(), **options)


def tokens_of(corpus):
    return corpus.read(0, corpus.manifest.tokens).tolist()


def test_documents_come_back_across_shards_and_the_fingerprint_is_of_the_tokens(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longreach.data.corpus.SHARD_TOKENS", 4)
        corpus = corpus_of(tmp_path / "a", ["héllo", "wo", "rld"])
    assert len([*corpus.folder.glob("tokens-*")]) == 4
    assert tokens_of(corpus) == [*"héllo".encode(), 256, *b"wo", 256, *b"rld", 256]
    assert corpus.read(-1, 1).tolist() == [256, ord("h")]
    assert [corpus.span(n) for n in range(3)] == [(0, 7), (7, 10), (10, 14)]
    same = corpus_of(tmp_path / "b", ["héllo", "wo", "rld"])
    other = corpus_of(tmp_path / "c", ["héllo", "wor", "ld"])
    assert same.manifest.fingerprint == corpus.manifest.fingerprint != other.manifest.fingerprint


@pytest.mark.parametrize("size", [65_536, 65_537, 300_000])
def test_the_last_ids_of_any_vocabulary_survive(tmp_path, size):
    vocabulary = {"?": 0, "a": size - 2, "<end>": size - 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    corpus = corpus_of(tmp_path, ["a", "b"], SubwordTokenizer(backend, size - 1))
    assert tokens_of(corpus) == [size - 2, size - 1, 0, size - 1]


def prefixing_tokenizer():
    """As Llama 2's, which marks the start of a text as it does a space."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["</s>"])
    backend.train_from_iterator([*ENGLISH.split(" ")], trainer)
    return SubwordTokenizer(backend, 0)


@pytest.mark.parametrize("learnt", [True, False])
def test_passages_give_the_tokens_of_the_whole_document(tmp_path, monkeypatch, learnt):
    monkeypatch.setattr(documents, "PASSAGE_CHARACTERS", 500)
    (tmp_path / "a.txt").write_text(ENGLISH, encoding="utf-8")
    tokenizer = tokenizer_for("bpe:500", tmp_path / "a.txt") if learnt else prefixing_tokenizer()
    corpus = prepare(tmp_path / "a.txt", tmp_path / "corpus", tokenizer)
    assert tokens_of(corpus) == [*tokenizer.encode(ENGLISH), tokenizer.eos_id]
    assert corpus.tokenizer().fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_is_flat_at_ten_times_the_corpus(tmp_path, monkeypatch, name):
    monkeypatch.setattr(preparation, "_GROUP_CHARACTERS", 1 << 16)
    line = json.dumps({"text": "some words " * 90}) + "\n"

    def peak(count):
        (tmp_path / name).write_text(line * count)
        tracemalloc.start()
        corpus = prepare(tmp_path / name, tmp_path / str(count), ByteTokenizer())
        rows = ShuffledRows(split(corpus, 0.01).training, 64, seed=0)
        for row in range(50):
            corpus.read(*rows(row)[0])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small = peak(400)
    assert peak(4000) < 1.2 * small


def test_prepare_learns_a_bpe_and_refuses_to_overwrite(cli, tmp_path):
    (tmp_path / "a.txt").write_text(ENGLISH, encoding="utf-8")
    arguments = ["prepare", tmp_path / "a.txt", "--out", tmp_path / "c", "--tokenizer", "bpe:400"]
    report = json.loads(cli(*arguments, "--json").out)
    corpus = Corpus(tmp_path / "c")
    assert report["vocab_size"] == 400 and report["tokens"] < report["bytes"] / 1.5
    assert corpus.tokenizer().decode(tokens_of(corpus)) == ENGLISH
    again = cli(*arguments)
    assert again.code == 2 and "already exists" in again.err


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_a_failed_preparation_leaves_nothing(cli, tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": 3}\n')
    result = cli("prepare", tmp_path, "--out", tmp_path / "c", "--tokenizer", tokenizer)
    assert result.code == 2 and "a.jsonl, line 2" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_max_tokens_stops_at_a_document_and_says_so(tmp_path, caplog):
    assert tokens_of(corpus_of(tmp_path, ["ab"] * 9, max_tokens=5)) == [97, 98, 256] * 2
    assert "stopped reading at 6 tokens" in caplog.text


def test_the_first_format_opens_and_damaged_or_newer_ones_are_refused(tmp_path):
    assert Corpus(SAMPLE).tokenizer().decode(tokens_of(Corpus(SAMPLE))[:11]) == "red fish 0 "
    folder = shutil.copytree(SAMPLE, tmp_path / "c")
    (folder / "tokens-00000.bin").write_bytes(b"ab")
    with pytest.raises(LongreachError, match=r"tokens-00000\.bin has 2 of its"):
        Corpus(folder)
    (folder / "corpus.json").write_text('{"version": 3, "novel": true}')
    with pytest.raises(LongreachError, match="3 is newer than this Longreach reads"):
        Corpus(folder)


def flip_a_bit(path, at=-3):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("sample", "name"),
    [("corpus-v1", name) for name in ("tokens-00001.bin", "ends.bin")]
    + [("corpus-v2", name) for name in ("tokens-00000.bin", "ends.bin", "mask.bin")],
)
def test_a_flipped_bit_in_a_small_corpus_is_found_on_opening(tmp_path, sample, name):
    folder = shutil.copytree(SAMPLE.with_name(sample), tmp_path / "c")
    flip_a_bit(folder / name)
    with pytest.raises(LongreachError, match=f"(?=.*{name}).* is damaged"):
        Corpus(folder)


def test_a_large_corpus_is_checked_block_by_block_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("longreach.data.arrays.BLOCK_BYTES", 16)
    folder = corpus_of(tmp_path, ["abc"] * 4000).folder
    flip_a_bit(folder / "tokens-00000.bin")
    flip_a_bit(folder / "ends.bin")
    with mock.patch("zlib.crc32", wraps=zlib.crc32) as crc32:
        corpus = Corpus(folder)
        assert corpus.read(*corpus.span(corpus.document_at(4001))).tolist() == [*b"abc", 256]
    assert crc32.call_count < 520  # Of 4,000 blocks.
    with pytest.raises(LongreachError, match=r"tokens-00000\.bin is damaged: .* byte 31,984"):
        corpus.read(15_990, 15_993)
    with pytest.raises(LongreachError, match=r"ends\.bin is damaged"):
        corpus.document_at(15_999)


def test_a_rerun_deletes_what_a_killed_preparation_left_but_not_a_running_ones(tmp_path):
    for name in (".corpus.0123abcd", ".corpus.mine"):
        (tmp_path / name).mkdir()
    (tmp_path / ".corpus.writing").touch()
    with new_folder(tmp_path / "corpus") as partial:
        with pytest.raises(LongreachError, match="another process is writing corpus"):
            corpus_of(tmp_path, ["a"])
        assert partial.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".corpus.mine", "a.jsonl", "corpus"]


def test_templated_text_gets_a_notice_and_a_setting_reads_its_special_tokens(tmp_path, caplog):
    tokenizer = load_tokenizer(tokenizer_folder(tmp_path / "tokenizer", "sentencepiece"))
    text = "<s><|start|>to be<|end|></s>"
    plain = corpus_of(tmp_path / "plain", [text], tokenizer)
    assert tokens_of(plain)[:-1] == tokenizer.encode(text) and "special_tokens=true" in caplog.text
    caplog.clear()
    special = corpus_of(tmp_path / "a", [text], tokenizer, reading=Reading(special_tokens=True))
    expected = tokenizer.backend.encode(text, add_special_tokens=False).ids
    assert [*tokenizer.prefix_ids, *tokens_of(special)] == expected and not caplog.text


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_has_every_item_once(count):
    assert sorted(shuffled(index, count, key=7) for index in range(count)) == [*range(count)]


@pytest.mark.parametrize(
    ("lengths", "held_tokens", "description"),
    [
        ([9] * 200, 100, "10 of 200 documents"),
        ([999, 799], 90, "the last 5% of each of 2 long documents"),
        ([1999], 100, "the end of the only document"),
        ([1, 1997], 100, "the last 5% of the longest document, and 0 of the 1 others"),
        ([99, 79], 80, "1 of 2 documents"),
    ],
)
def test_held_out_text_is_whole_documents_and_the_ends_of_long_ones(
    tmp_path, lengths, held_tokens, description
):
    corpus = corpus_of(tmp_path, ["x" * length for length in lengths])
    training, held_out, said = split(corpus, 0.05)
    assert (held_out.tokens, said) == (held_tokens, description)
    positions = [at for span in training.spans + held_out.spans for at in range(*span)]
    assert sorted(positions) == [*range(corpus.manifest.tokens)]
    assert all(corpus.begins_document(start) for start, _ in held_out.spans) != ("the" in said)


def test_large_files_and_small_ones_are_held_out_in_proportion(tmp_path):
    corpus = corpus_of(tmp_path, [letter * 29_999 for letter in "abcd"] + ["e" * 99] * 400)
    _, held_out, said = split(corpus, 0.05)
    assert Counter("".join(held_out.texts())) == dict.fromkeys("abcd", 1499) | {"e": 20 * 99}
    assert said == "the last 5% of each of 4 long documents, and 20 of the 400 others"


def test_each_epoch_has_every_token_in_full_rows_cut_at_documents(tmp_path):
    draw = random.Random(0)
    corpus = corpus_of(tmp_path, ["x" * draw.choice([1, 2, 63, 65]) for _ in range(60)])
    training = split(corpus, 0.1).training
    rows = ShuffledRows(training, 16, seed=1)
    epochs = [[rows(e * rows.per_epoch + n) for n in range(rows.per_epoch)] for e in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    for epoch in epochs:
        assert all(sum(end - start for start, end in row) == 16 for row in epoch)
        pieces = [piece for row in epoch for piece in row]
        assert all(256 not in corpus.read(start, end - 1) for start, end in pieces)
        seen = Counter(at for piece in pieces for at in range(*piece))
        assert seen.keys() == {at for span in training.spans for at in range(*span)}
        assert seen.total() < training.tokens + 2 * 16


def test_validation_rows_are_all_of_the_text_or_spread_over_it(tmp_path):
    part = whole(corpus_of(tmp_path, ["x" * 94]))
    assert spaced_rows(part, 40, 1000) == [[(0, 40)], [(40, 80)], [(80, 95)]]
    assert spaced_rows(part, 10, 20) == [[(0, 10)], [(50, 60)]]
