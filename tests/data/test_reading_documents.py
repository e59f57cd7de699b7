import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from longreach import LongreachError
from longreach.data import Reading, read_documents
from longreach.data.documents import PASSAGE_CHARACTERS, read_passages

TEXT = "Première ligne, 第二 😀\n\nand a third after a blank one\n"
DOCUMENTS = ["one\nof them", "deux 😀", "three\u2028lines"]


def lines(field="text", **options):
    records = ({"id": str(n), field: text} for n, text in enumerate(DOCUMENTS))
    return "".join(json.dumps(record, ensure_ascii=False, **options) + "\n" for record in records)


def read(tmp_path, name, content, **reading):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(tmp_path / name, Reading(**reading)))


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_encodings_and_line_ends_give_the_clean_text(tmp_path, encoding, newline):
    assert read(tmp_path, "a.txt", TEXT.replace("\n", newline).encode(encoding)) == [TEXT]
    assert read(tmp_path, "a.jsonl", lines().replace("\n", newline).encode(encoding)) == DOCUMENTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_format_may_be_compressed(tmp_path, suffix):
    compress = COMPRESSORS[suffix]
    assert read(tmp_path, f"a.txt{suffix}", compress(TEXT.encode())) == [TEXT]
    assert read(tmp_path, "unnamed.txt", compress(TEXT.encode())) == [TEXT]
    assert read(tmp_path, f"A.JSONL{suffix}", compress(lines().encode()) * 2) == DOCUMENTS * 2
    assert read(tmp_path, f"a.parquet{suffix}", compress(parquet(text=DOCUMENTS))) == DOCUMENTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_truncated_archive_is_an_error(tmp_path, suffix):
    whole = COMPRESSORS[suffix](" ".join(map(str, range(9999))).encode())
    with pytest.raises(LongreachError, match=f"cannot read .*a.txt{suffix}"):
        read(tmp_path, f"a.txt{suffix}", whole[:-20])


@pytest.mark.parametrize(
    "content",
    [
        lines("Text"),
        lines(" TEXT "),
        lines("content"),
        "\n" + lines().replace("}\n", "}\n \n\n"),
        lines().rstrip(),
        lines().replace('{"id": "1"', '\ufeff{"id": "1"'),
        json.dumps([{"story": text, "n": 1} for text in DOCUMENTS], indent=2),
        "\n".join(map(json.dumps, DOCUMENTS)),
    ],
)
def test_json_as_people_save_it_gives_the_same_documents(tmp_path, content):
    assert read(tmp_path, "a.jsonl", content) == DOCUMENTS


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_table_gives_a_column_whatever_its_cells_hold(tmp_path, name, delimiter):
    texts, sink, limit = (
        [*DOCUMENTS, '"a", b;\tc', "long " * 30_000],
        io.StringIO(),
        csv.field_size_limit(),
    )
    csv.writer(sink, delimiter=delimiter).writerows([("id", "Text "), ("", ""), *enumerate(texts)])
    assert read(tmp_path, name, "\ufeff" + sink.getvalue()) == texts
    assert read(tmp_path, name, sink.getvalue(), field="id") == [*"01234"]
    assert csv.field_size_limit() == limit


def test_a_field_is_refused_where_no_file_has_records(tmp_path):
    with pytest.raises(LongreachError, match=r"a\.txt is plain text, which has no field 'b'"):
        read(tmp_path, "a.txt", "one", field="b")
    (tmp_path / "b.csv").write_text("a,b\n1,two\n")
    assert list(read_documents(tmp_path, Reading(field="b"))) == ["one", "two"]


def test_zstandard_may_have_a_long_window_and_skippable_frames(tmp_path):
    frame = zstandard.compress(TEXT.encode())
    # The header that `zstd --long=31` gives a stream of unknown size.
    frame = frame[:4] + bytes([0, (31 - 10) << 3]) + frame[zstandard.frame_header_size(frame) :]
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    assert read(tmp_path, "a.zst", b"P*M\x18\1\0\0\0?" + frame) == [TEXT]


def test_a_field_and_an_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "a.jsonl", lines("Story"), field="story") == DOCUMENTS
    assert read(tmp_path, "a.parquet", parquet(text=[*"abc"], b=DOCUMENTS), field="b") == DOCUMENTS
    assert read(tmp_path, "a.txt", "café €".encode("cp1252"), encoding="cp1252") == ["café €"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9\r\n", "a.txt, line 3: not valid utf-8"),
        ("a.txt", b"word\n" * 50_000 + b"\xff", "line 50001: not valid utf-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2: not valid utf-16"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is not text"),
        ("a.jsonl", lines() + '\n{"text": "cut', "a.jsonl, line 5: not valid JSON"),
        ("a.jsonl", lines() + '{"txt": "a"}', "line 4: no field 'text' among 'txt'"),
        ("a.jsonl", lines() + '{"text": null}', "line 4, field 'text': expected text, found null"),
        ("a.jsonl", '{"text": ["a"]}', "line 1, field 'text': expected text, found list"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1, .*surrogate"),
        ("a.jsonl", lines("story"), "line 1: no field 'text' among 'id', 'story'; name"),
        ("a.jsonl", '{"source": "wiki"}\n' + lines(), "line 1: no field 'text' among 'source'"),
        (
            "a.jsonl",
            '{"source": "The Wiki"}\n' + lines(),
            "line 1: no field 'text', which .*line 2",
        ),
        ("a.jsonl", '{"title": "A b", "words": ["a"]}', "line 1: no field 'text'"),
        ("a.json", '[\n{"role": "user", "content": "a"}]', "item 1: a lone message"),
        ("a.jsonl", '{"id": "0", "messages": []}', "line 1 is a conversation, where text is"),
        ("a.csv", "no header\nbut lines\n", "line 2: no field 'text' among 'no header'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", "id,text\n1\n", "line 2: 1 cells under a header of 2"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: bad quoting"),
        ("a.csv", "Text,text\na,b\n", "line 1: two columns are named 'text'"),
        ("a.parquet", parquet(text=["a", None]), "a.parquet, row 2, field 'text'"),
        ("a.parquet", parquet(text=DOCUMENTS)[:-9], "cannot read .*a.parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_bad_file_is_named_with_its_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(LongreachError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_zero_bytes_need_a_mark_or_a_named_encoding(tmp_path, encoding):
    text = f"{TEXT}\0{TEXT}"
    with pytest.raises(LongreachError, match=r"line [14] holds a zero byte\. Name its encoding"):
        read(tmp_path, "a.txt", text.encode(encoding))
    assert read(tmp_path, "a.txt", text.encode(encoding), encoding=encoding) == [text]
    assert read(tmp_path, "a.txt", f"\ufeff{text}".encode(encoding)) == [text]


def test_empty_documents_are_counted_aloud(tmp_path, caplog):
    assert read(tmp_path, "a.jsonl", lines() + '{"text": ""}') == DOCUMENTS
    assert "skipped 1 empty of 4 documents" in caplog.text


def test_folders_and_globs_are_read_in_order_without_hidden_files_or_runs(tmp_path):
    files = {
        "b.txt": "b",
        "a/z.md": "z",
        "c[1].txt": "c",
        ".DS_Store": "\0",
        "d/corpus.json": '"d"',
    }
    files["run/run.json"] = '{"format": "longreach-run"}'
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list(read_documents(tmp_path)) == ["z", "b", "c", "d"]
    assert list(read_documents(tmp_path / "*.txt")) == ["b", "c"]
    assert list(read_documents(tmp_path / "c[1].txt")) == ["c"]
    with pytest.raises(LongreachError, match="matches no files"):
        list(read_documents(tmp_path / "*.jsonl"))


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "*/*.txt"])
def test_links_lead_to_each_file_once(tmp_path, pattern):
    (tmp_path / "v3").mkdir()
    (tmp_path / "v3" / "a.txt").write_text("a")
    for name, target in {"latest": "v3", "self": ".", "again": ".", "b.txt": "v3/a.txt"}.items():
        (tmp_path / name).symlink_to(target)
    assert list(read_documents(tmp_path / pattern)) == ["a"]


@pytest.mark.parametrize(
    "make",
    [os.mkfifo, lambda path: path.symlink_to("gone"), lambda path: path.write_bytes(b"\x89PNG\0")],
)
def test_an_odd_entry_is_named_before_any_text_is_read_and_can_be_excluded(tmp_path, make, caplog):
    (tmp_path / "old" / "x").mkdir(parents=True)
    (tmp_path / "a.txt").write_text("a")
    make(tmp_path / "old" / "x" / "odd")
    with pytest.raises(LongreachError, match=r"odd is .*--exclude 'odd'"):
        next(read_documents(tmp_path))
    for pattern in ("odd", "o*", "./old/", "old/**", "**/x/*d", f"{tmp_path}/old/**/odd"):
        assert list(read_documents(tmp_path, Reading(exclude=[pattern, "*.md"]))) == ["a"]
        assert list(read_documents(tmp_path / "**/*", Reading(exclude=pattern))) == ["a"]
    assert caplog.text.count("excludes nothing") == caplog.text.count("'*.md'") == 6


def test_a_pipe_from_the_shell_is_read():
    reader, writer = os.pipe()
    os.write(writer, lines("story").encode())
    os.close(writer)
    assert list(read_documents(f"/dev/fd/{reader}", Reading(field="story"))) == DOCUMENTS
    os.close(reader)


@pytest.mark.parametrize("unit", ["some words\r\n", "没有空格"])
def test_a_long_file_comes_in_bounded_passages_that_add_up_to_it(tmp_path, unit):
    text = unit * 60_000
    assert read(tmp_path, "a.txt", text) == [text.replace("\r", "")]
    passages = list(read_passages(tmp_path / "a.txt"))
    assert max(len(passage.text) for passage in passages) <= 2 * PASSAGE_CHARACTERS
    assert [passage.last for passage in passages] == [False] * (len(passages) - 1) + [True]


def test_a_hugging_face_dataset_is_streamed(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text('{"id": "0", "text": "other"}\n')
    (tmp_path / "set" / "test.jsonl").write_text(lines(), encoding="utf-8")
    assert list(read_documents(f"hf:{tmp_path / 'set'}::test")) == DOCUMENTS
    with pytest.raises(LongreachError, match=r"cannot stream .*dev"):
        list(read_documents(f"hf:{tmp_path / 'set'}::dev"))


def test_reading_needs_no_torch():
    code = "import sys, longreach.data.preparation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
