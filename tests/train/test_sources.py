"""Several weighted sources in one run."""

import json
from collections import Counter

import pytest

from longreach import LongreachError
from longreach.data import Reading, prepare
from longreach.data.mixture import MixedRows
from longreach.text import ByteTokenizer
from longreach.train import load_config, train
from longreach.train.run import RunFolder, open_run
from tests.train.runs import micro_config, write_text


def test_sources_give_their_shares_of_rows_and_each_has_its_own_score(text, tmp_path):
    digits = tmp_path / "digits.jsonl"
    digits.write_text("".join(json.dumps({"n": str(7**n)}) + "\n" for n in range(60)))
    paths = [str(text), {"path": str(digits), "field": "n"}, str(write_text(tmp_path / "c", 30))]
    config = micro_config(text, steps=2, data__path=paths, data__weights=[5, 2, 1])
    result = train(config, tmp_path / "run")
    scores = result.held_out_by_source
    assert [*scores] == [text.name, "digits.jsonl", "c"]
    mean = sum(w * score.loss for w, score in zip([5, 2, 1], scores.values(), strict=True)) / 8
    assert result.held_out.loss == pytest.approx(mean)
    assert result.held_out.tokens == sum(score.tokens for score in scores.values())

    rows = MixedRows(open_run(RunFolder(tmp_path / "run")).text, 16, seed=0)
    for start in (0, 8, 10**12):
        found = Counter(rows(row)[0].folder.name for row in range(start, start + 8))
        assert found == {"1": 5, "2": 2, "3": 1}
    assert train(config.overridden({"steps": 3}), tmp_path / "run", resume=True).steps == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"path": ["a", "b"], "weights": [1]}, "data.weights: 1 weights for 2 sources"),
        ({"path": ["a", "b"], "validation": "c"}, "data.validation: with several sources"),
        (["a", {"path": "b", "feild": "x"}], r"data.path\[1\]: feild: unknown key"),
        ([], "list of sources is empty"),
    ],
)
def test_a_faulty_list_of_sources_is_refused(data, message):
    with pytest.raises(LongreachError, match=message):
        load_config(None, {"data": data})


def test_a_setting_must_bear_on_some_source(text, tmp_path):
    (book := tmp_path / "book.txt").write_text("some words " * 9)
    tokens = prepare(text, tmp_path / "tokens", ByteTokenizer(), Reading(field="text")).folder
    for path, key, value in [(book, "field", "text"), (tokens, "loss_on", "all")]:
        with pytest.raises(LongreachError, match=f"data.{key} '{value}' would have no effect"):
            train(micro_config(path, **{f"data__{key}": value}), tmp_path / "run")
    config = micro_config(text, steps=1, data__path=[str(book), str(tokens)], data__field="text")
    assert train(config, tmp_path / "run").steps == 1


def test_a_raw_file_may_move_but_not_change(text, tmp_path):
    first = write_text(tmp_path / "a.jsonl", 40)
    train(micro_config(text, steps=1, data__path=[str(text), str(first)]), tmp_path / "run")
    moved = first.rename(tmp_path / "b.jsonl")
    settings = {"steps": 2, "data.path": [str(text), str(write_text(tmp_path / "c.jsonl", 41))]}
    with pytest.raises(LongreachError, match=r"started with data\.path"):
        train(load_config(None, settings), tmp_path / "run", resume=True)
    settings["data.path"][1] = str(moved)
    assert train(load_config(None, settings), tmp_path / "run", resume=True).steps == 2


def test_a_zeroed_shard_stops_a_resumed_run_and_nothing_is_deleted(cli, text, tmp_path):
    train(micro_config(text, steps=1), tmp_path)
    shard = tmp_path / "corpus" / "tokens-00000.bin"
    shard.write_bytes(bytes(shard.stat().st_size))
    before = sorted(tmp_path.rglob("*"))
    result = cli("train", "--resume", "--out", tmp_path, "--steps", 2)
    assert result.code == 2 and "tokens-00000.bin is damaged" in " ".join(result.err.split())
    assert sorted(tmp_path.rglob("*")) == before
