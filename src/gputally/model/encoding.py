"""Bytes into text, however the file was saved."""

import codecs


def decode_text(raw: bytes) -> str:
    """UTF-8 or UTF-16; bytes that are not UTF-8 are read as Latin-1, the rest unharmed."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    return raw.decode("utf-8-sig", "gputally-latin-1")


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("gputally-latin-1", _as_latin_1)
