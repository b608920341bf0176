"""Which encoding a text file has: its byte-order mark's, the user's, or UTF-8. None is guessed."""

import codecs

from spdl_nodes.io import FormatError

# UTF-32's little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an Excel workbook; save the sheet as CSV",
    b"PAR1\x15": "a Parquet file; use sn.read_parquet",
    b"ARROW1\0\0": "an Arrow file; use sn.read_arrow",
    b"\x93NUMPY": "a NumPy array; use sn.read_tokens or sn.io.load_npy",
    b"version https://git-lfs.": "a Git LFS pointer; fetch the data with git lfs pull",
}
_TAR_MARK, _TAR_MARK_AT = (b"ustar\0", b"ustar  \0"), 257
_SYNTAX = "\t\n\r \"',;|[]{}\\09az"
# In these, the bytes of a quote or a delimiter can be part of another character.
_SHIFTING = ("iso2022", "utf-7", "hz", "idna", "punycode", "unicode-escape", "raw-unicode-escape")


def check_encoding(encoding: str | None) -> str | None:
    """Return the standard name of a user's encoding."""
    if encoding is None:
        return None
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        is_like_ascii = _SYNTAX.encode(name) == _SYNTAX.encode()
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding must name one of Python's encodings, such as 'cp1252', got {encoding!r}"
        ) from None
    if name.startswith(_SHIFTING) or not (is_like_ascii or unit_of(name) > 1):
        raise ValueError(
            f"records cannot be found in {encoding!r} without decoding all that is before them; "
            "convert the files to UTF-8"
        )
    return name


def unit_of(encoding: str) -> int:
    """Return the bytes of a code unit."""
    return {"utf-16": 2, "utf-32": 4}.get(encoding[:6], 1)


def encoding_of(head: bytes, given: str | None) -> tuple[str, int]:
    """Return the encoding of the file that starts with `head`, and where its text starts."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name, len(mark)
    for mark, what in _NOT_TEXT.items():
        if head.startswith(mark):
            raise FormatError(f"this is not text, but {what}")
    if head.startswith(_TAR_MARK, _TAR_MARK_AT):
        raise FormatError("this is not text, but a tar archive; unpack it, or use sn.read_tar")
    if head and given in ("utf-16", "utf-32"):
        raise FormatError(
            f"line 1 has no byte-order mark; pass encoding='{given}-le' or '{given}-be'"
        )
    # UTF-16 of Latin letters is also valid UTF-8, with a NUL beside each.
    if given is None and (likely := _unmarked(head)):
        raise FormatError(
            f"line 1 is not UTF-8: its NUL bytes look like {likely.upper()} without a byte-order "
            f"mark; pass encoding={likely!r}, or encoding='utf-8' if the NULs are text"
        )
    return given or "utf-8", 0


def _unmarked(head: bytes) -> str | None:
    nuls = head.count(0)
    for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be") if nuls > 1 else ():
        text = codecs.getincrementaldecoder(name)("replace").decode(head)
        explained = sum(map(str.isascii, text)) * (unit_of(name) - 1)
        # Other scripts have NULs only beside their spaces, digits and line ends.
        is_wide = 4 * nuls >= len(head) or 0 < text.count("\n") == head.count(b"\n")
        if is_wide and 4 * explained >= 3 * nuls and not {"\0", "\ufffd"} & set(text):
            return name
    return None


def undecodable(error: UnicodeDecodeError, encoding: str) -> str:
    """Say what is wrong with a line, and what to do."""
    found = error.object[error.start : error.end].hex(" ")
    fix = "the file is damaged or cut off, or needs another encoding="
    if encoding == "utf-8":
        fix = (
            "pass the file's encoding, such as encoding='cp1252' for Excel and Windows in Western "
            "Europe and the Americas, or save it as UTF-8"
        )
    return f"is not {encoding.upper()} (bytes {found}: {error.reason}); {fix}"
