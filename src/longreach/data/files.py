"""Opens data files, whatever their compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from longreach.errors import LongreachError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_HEAD_BYTES = 4096
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SURROGATE = re.compile("[\ud800-\udfff]")

# Bytes that do not decode become a lone surrogate, so that the reader can name their line.
codecs.register_error("longreach.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def optional_module(name: str, purpose: str) -> ModuleType:
    """A module of the `data` extra."""
    try:
        return import_module(name)
    except ImportError:
        raise LongreachError(
            f"{purpose} needs {name.partition('.')[0]}; run `pip install 'longreach[data]'`"
        ) from None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's content, decompressed if its first bytes say that it is compressed."""
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb"))
            unpacked = _decompressor(stream, path)
            yield stream if unpacked is None else stack.enter_context(io.BufferedReader(unpacked))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LongreachError(f"cannot read {path}: {cause}") from None


def _decompressor(stream: io.BufferedReader, path: Path) -> Any:
    head = stream.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(stream)
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open(stream)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(stream)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # pzstd writes the second.
        return _Zstandard(stream, optional_module("zstandard", f"reading {path}"))
    return None


class _Zstandard(io.RawIOBase):
    """Frames with any window. The library's own reader takes a truncated file for a whole one."""

    def __init__(self, stream: io.BufferedReader, library: ModuleType) -> None:
        self._blocks, self._held = self._decompressed(stream, library), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._held.readinto(buffer)):
            if (block := next(self._blocks, None)) is None:
                break
            self._held = io.BytesIO(block)
        return count

    @staticmethod
    def _decompressed(stream: io.BufferedReader, library: ModuleType) -> Iterator[bytes]:
        decompressor = library.ZstdDecompressor(max_window_size=1 << 31)
        data = b""
        while data := data or stream.read(_HEAD_BYTES):
            frame = decompressor.decompressobj()
            while not frame.eof:
                if not (data := data or stream.read(_HEAD_BYTES)):
                    raise EOFError("the file ends inside a Zstandard frame")
                try:
                    yield frame.decompress(data)
                except library.ZstdError as error:
                    raise OSError(str(error)) from None
                data = frame.unused_data


class TextFile:
    """Decoded text with every line ending as LF, which knows the line that it has reached."""

    def __init__(self, path: Path, stream: io.BufferedReader, encoding: str | None) -> None:
        self.path, self.line = path, 1
        self._encoding = _encoding(path, stream.peek(_HEAD_BYTES), encoding)
        self._text = io.TextIOWrapper(stream, self._encoding, errors="longreach.mark")

    def read(self, characters: int = -1) -> str:
        return self._checked(self._text.read(characters))

    def readline(self) -> str:
        return self._checked(self._text.readline())

    def _checked(self, text: str) -> str:
        if (bad := first_surrogate(text)) is not None:
            line = self.line + text.count("\n", 0, bad)
            raise LongreachError(
                f"{self.path}, line {line}: not valid {self._encoding.removesuffix('-sig')}; "
                "save the file as UTF-8, or name its encoding (such as cp1252) with --encoding "
                "or data.encoding"
            )
        self.line += text.count("\n")
        return text


def first_surrogate(text: str) -> int | None:
    """Where `text` holds half of a character, which no tokenizer can take."""
    found = None if text.isascii() else _SURROGATE.search(text)
    return found.start() if found else None


def _encoding(path: Path, head: bytes, named: str | None) -> str:
    """The encoding that a byte-order mark declares, or else the one named, or else UTF-8."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if named is None and (zero := head.find(0, 0, _HEAD_BYTES)) >= 0:
        line = head.count(b"\n", 0, zero) + 1
        raise LongreachError(
            f"{path} is not text: line {line} holds a zero byte. Name its encoding with --encoding "
            "or data.encoding (such as utf-16-le, or utf-8 to keep such bytes)"
        )
    return named or "utf-8"
