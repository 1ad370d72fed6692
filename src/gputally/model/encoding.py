"""Bytes into text, however the file was saved."""

import codecs
import errno
import io
from typing import BinaryIO

from gputally.model.units import BYTES_PER_MIB

# Real output shrinks by 5 to 100 times. Padding shrinks by 1,000, and would fill the memory.
MAX_GZIP_RATIO = 250
MAX_BYTES_AT_ANY_RATIO = 128 * BYTES_PER_MIB

_CHUNK_BYTES = 4 * BYTES_PER_MIB
_HEAD_BYTES = 512
_STRAY_NULS = 8  # In the head of a file that is still taken for text.
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"BZh9": "packed with bzip2",
    b"SQLite format 3": "a database",
    b"{\\rtf": "rich text",
}
_MARKED = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's mark, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(raw: bytes | bytearray) -> str:
    """UTF-8, -16 or -32. Bytes that are not UTF-8 are read as Windows' Latin-1."""
    if wide := _wide_encoding(raw):
        return raw.decode(wide, "replace")
    return raw.decode("utf-8-sig", "gputally-latin-1")


def file_text(file: BinaryIO, max_bytes: int) -> str:
    """Unpacked and decoded, with plain line ends. Raises OSError; `strerror` is the cause."""
    try:
        text = decode_text(_unpacked(file, max_bytes))
        if "\r" in text:  # `ssh -t` on Windows doubles it.
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
            text = text if "\n" in text else text.replace("\r", "\n")
        return text.replace("\n\ufeff", "\n")  # Files that were joined keep their marks.
    except MemoryError:
        raise OSError(errno.ENOMEM, "it does not fit into memory") from None


def _unpacked(file: BinaryIO, max_bytes: int) -> bytearray:
    raw = _whole(file, max_bytes, f"it is larger than {max_bytes // BYTES_PER_MIB:,} MiB")
    if not raw.startswith(_GZIP):
        return raw
    import gzip
    import zlib

    most = min(max_bytes, max(MAX_BYTES_AT_ANY_RATIO, len(raw) * MAX_GZIP_RATIO))
    too_much = f"it unpacks to more than {most // BYTES_PER_MIB:,} MiB"
    too_much += f", over {MAX_GZIP_RATIO} times its size" if most < max_bytes else ""
    try:
        return _whole(gzip.GzipFile(fileobj=io.BytesIO(raw)), most, too_much)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise OSError(errno.EINVAL, f"it is a damaged gzip file ({error})") from None


def _whole(file: BinaryIO | io.BufferedIOBase, max_bytes: int, too_much: str) -> bytearray:
    raw = bytearray(file.read(_HEAD_BYTES))
    kind = next((name for magic, name in _NOT_TEXT.items() if raw.startswith(magic)), None)
    may_hold_nuls = raw.startswith(_GZIP) or _wide_encoding(raw)
    if kind or (raw.count(0) > _STRAY_NULS and not may_hold_nuls):
        raise OSError(errno.EINVAL, f"it is {kind or 'binary'}, and neither plain text nor gzip")
    while len(raw) <= max_bytes and (chunk := file.read(_CHUNK_BYTES)):
        raw += chunk
    if len(raw) > max_bytes:
        raise OSError(errno.EFBIG, too_much)
    return raw


def _wide_encoding(raw: bytes | bytearray) -> str | None:
    for mark, encoding in _MARKED.items():
        if raw.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the empty half of each ASCII character.
    empty = [byte == 0 for byte in raw[:4]]
    if empty == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if empty == [True, False, True, False] else None


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("gputally-latin-1", _as_latin_1)
