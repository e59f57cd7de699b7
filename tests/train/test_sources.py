"""Several weighted sources in one run."""

import json
from collections import Counter

import pytest

from longreach import LongreachError
from longreach.data.mixture import MixedRows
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
