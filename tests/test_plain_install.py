"""Longreach works with its required packages alone: no Triton, no compiler and no extra."""

import json
import os
import subprocess
import sys

ABSENT = """
    triton transformers accelerate starlette uvicorn prometheus_client llguidance lm_eval pyarrow
    datasets tensorboard
"""
SCRIPT = """
import json, sys
sys.modules |= dict.fromkeys(sys.argv[1].split())
from longreach.cli import main
codes = []
for line in sys.argv[2:]:
    try:
        main(line.split())
    except SystemExit as end:
        codes.append(end.code or 0)
print(json.dumps(codes))
"""


def test_it_trains_generates_and_exports_and_names_the_extra_for_the_rest(tmp_path):
    (tmp_path / "book.txt").write_text("To be, or not to be. " * 100)
    lines = [
        "train --size 50k --steps 2 --data book.txt --out run --no-sample --device cpu",
        "generate run --max-tokens 3 --device cpu",
        "export run --out exported",
        "serve run --port 0",
        "eval run --task short",
    ]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, ABSENT, *lines],
        cwd=tmp_path,
        env=os.environ | {"PATH": "", "CC": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [0, 0, 0, 2, 2], done.stderr
    assert "longreach[serve]" in done.stderr and "longreach[eval]" in done.stderr
