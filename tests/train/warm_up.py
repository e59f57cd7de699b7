"""Imported by the process from which the tests' children fork, so that each starts at once."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

# A process cannot fork once it has used a GPU or OpenMP's threads.
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", NUMBA_THREADING_LAYER="workqueue")

from longreach.train import train
from tests.train.runs import micro_config, write_text

with TemporaryDirectory() as folder:
    config = micro_config(write_text(Path(folder, "text.jsonl")), steps=1)
    train(config, Path(folder, "run"))
    train(config.replace(steps=2), Path(folder, "run"), resume=True)
