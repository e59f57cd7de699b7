"""Every stored format has a sample, and a later version of it is refused as such."""

import re
import shutil
from pathlib import Path

import pytest

import longreach

SAMPLES = Path(__file__).parent / "samples"
RESUME = "train --resume --out run-v1 --steps 3"
# For each file that carries a version, a command that reads it. The state's is in tests/state.
READERS = {
    "architecture-v1.yaml": "inspect architecture-v1.yaml",
    "model-v1/config.json": "generate model-v1",
    "model-v2/config.json": "generate model-v2",
    "corpus-v1/corpus.json": "train --data corpus-v1 --steps 1",
    "corpus-v2/corpus.json": "train --data corpus-v2 --steps 1",
    "run-v1/run.json": RESUME,
    "run-v1/checkpoints/step-00000002/progress.json": RESUME,
    "run-v2/run.json": RESUME.replace("v1", "v2"),
    "run-v3/run.json": RESUME.replace("v1", "v3"),
    "run-v2/model/adapters.json": "generate run-v2",
    "comparison-v1/plan.json": "compare --resume --out comparison-v1",
    "comparison-v2/plan.json": "compare --resume --out comparison-v2",
    "conversion-v1/conversion.json": "convert conversion-v1/teacher --resume --out conversion-v1",
    "decode-v1.json": "bench decode decode-v1.json --out plots",
}


def test_every_sample_has_a_reader():
    read = {Path(name).parts[0] for name in READERS} | {"state-v1"}
    assert {path.name for path in SAMPLES.iterdir()} == read


@pytest.mark.parametrize("name", READERS)
def test_a_later_version_asks_for_an_upgrade(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    text = Path(name).read_text("utf-8")
    # A later version is likely to have keys that this one does not know.
    later = 'version": 99, "novelty": 1' if name.endswith(".json") else "version: 99\nnovelty: 1"
    Path(name).write_text(re.sub(r'version"?: \d', later, text, count=1), "utf-8")
    result = cli(*READERS[name].split())
    assert result.code == 2
    assert Path(name).name in result.err and "upgrade" in result.err


def test_an_architecture_of_version_1_still_means_the_same():
    spec = longreach.architecture(SAMPLES / "architecture-v1.yaml")
    assert (spec.parameter_count(), spec.state_bytes(100)) == (452_824, 59_264)
