"""Writes the real text for these conversions: 33 MB of news, books, reviews and speeches.

    python configs/convert/prose.py ~/nltk_data/corpora > prose.jsonl

They are among NLTK's corpora, which `python -m nltk.downloader` or conda-forge's `nltk_data` gives
unpacked. Each has its own licence and credits there. None holds Wikipedia.
"""

import json
import random
import re
import sys
from pathlib import Path

FILES = {
    "abc": "*.txt",
    "brown": "c???",
    "gutenberg": "*.txt",
    "inaugural": "*.txt",
    "movie_reviews": "*/*.txt",
    "reuters": "training/*",
    "state_union": "*.txt",
    "webtext": "*.txt",
}
MOST_OF_A_CORPUS, LONGEST = 6_000_000, 24_000

rng, documents = random.Random(0), []
for corpus, pattern in FILES.items():
    pieces = []
    for file in sorted(Path(sys.argv[1], corpus).glob(pattern)):
        text = file.read_text("latin-1")
        if corpus == "brown":  # Each word carries its part of speech.
            text = re.sub(r"/[^/\s]+(?=\s)", "", text)
        text = "\n".join(" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
        pieces += [text[start : start + LONGEST] for start in range(0, len(text), LONGEST)]
    if not pieces:
        sys.exit(f"{sys.argv[1]} has no unpacked corpus {corpus}")
    rng.shuffle(pieces)
    room = MOST_OF_A_CORPUS
    documents += [piece for piece in pieces if (room := room - len(piece)) > 0 and piece.strip()]
rng.shuffle(documents)
for document in documents:
    print(json.dumps({"text": document}))
