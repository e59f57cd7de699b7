"""Small files and models under the names that the pages use, made when one is first read."""

import json
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from zlib import crc32

import pyarrow

from longreach.data import Reading, prepare
from longreach.text import load_tokenizer
from longreach.train import load_config, train
from tests.docs.shell import MICRO_RUN
from tests.models import micro_model, micro_spec
from tests.text.folders import tokenizer_folder

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "".join(topics.values())[:4000]


class StandIns:
    """Each is made once in `store`, and copied to the current folder."""

    def __init__(self, store):
        self.store = store
        self._makers = {
            r"[\w-]+\.txt$": self._text,
            r"letters(?=/|$)": self._letters,
            r"crawl(?=/)": self._crawl,
            r"corpus$": self._corpus,
            r"runs/[\w-]+": self._run,
            re.escape(HUB_MODEL): self._chat_model,  # A folder wins over a hub name.
        }

    def supply(self, words):
        """Put in place whatever the `words` name, unless it is there."""
        for word in words:
            for pattern, make in self._makers.items():
                if (name := re.match(pattern, word)) and not (target := Path(name[0])).exists():
                    original = self.store / target
                    if not original.exists():
                        make(original)
                    (shutil.copytree if original.is_dir() else shutil.copy)(original, target)

    def _text(self, path):
        path.write_text(TEXT, "utf-8")
        return str(path)

    def _letters(self, folder):
        folder.mkdir()
        self._text(folder / "first.txt")

    def _crawl(self, folder):
        folder.mkdir()
        with pyarrow.output_stream(folder / "first.jsonl.zst") as file:
            file.write(json.dumps({"text": TEXT}).encode())

    def _corpus(self, folder):
        prepare(self._text(self.store / "book.txt"), folder, load_tokenizer("bytes"), Reading())

    def _run(self, folder):
        """Runs differ in their seeds, so that several can be compared."""
        objective = "diffusion" if folder.name == "diffusion" else "ar"
        own = {"arch": micro_spec("sambay", objective=objective)}
        own["seed"] = crc32(folder.name.encode())
        data = {"data.path": self._text(self.store / "book.txt")}
        train(load_config(None, MICRO_RUN | own | data), folder)

    def _chat_model(self, folder):
        model = micro_model("transformer", vocab_size=288)
        model.tokenizer = load_tokenizer(tokenizer_folder(self.store / "tokenizer"))
        model.save(folder)
