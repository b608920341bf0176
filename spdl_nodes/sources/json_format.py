"""The values of JSON and JSON Lines files, as Python's json module gives them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from spdl_nodes.io import FormatError
from spdl_nodes.sources.text_block import BadRecord, Parser, Prelude, quoted
from spdl_nodes.sources.text_format import TextFormat
from spdl_nodes.sources.text_scan import Head, Kind, Place, count_line_ends

_SAMPLED_RECORDS, _MOST_KEYS = 20, 1000
_SPACE = " \t\r\n"
# What `json.loads` calls, after checks that cost as much as a short record does.
_scan: Callable[[str, int], tuple[Any, int]] = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
_decode = msgspec.json.Decoder().decode
# msgspec cuts an exponent to five digits, which changes a number of about 10,000 digits or more.
_MOST_QUICK_CHARS = 1 << 13


class JsonLinesFormat(TextFormat):
    reader = "read_jsonl"

    def __init__(
        self,
        columns: list[str] | None,
        encoding: str | None,
        max_bytes: int | None,
        on_error: object,
    ) -> None:
        super().__init__(encoding, max_bytes, on_error)
        self.columns = columns

    def decoding(self) -> object:
        return self.columns

    def prelude(self, head: Head) -> Prelude:
        grammar = head.grammar(Kind.LINES, skips_blank=True)
        sample, values = head.sample(head.start, grammar, _SAMPLED_RECORDS, least=2), []
        for record in sample:
            with suppress(ValueError, RecursionError):
                values.append(json.loads(record.text))
        if sample and _is_one_document([record.text.strip() for record in sample], values):
            raise FormatError(
                f"line {sample[0].start.line} starts one JSON document, where each line should be "
                "a record of its own; read the file with sn.read_json"
            )
        keys = {key: None for value in values if isinstance(value, dict) for key in value}
        details = {"keys": list(keys) if len(keys) <= _MOST_KEYS else []}
        return Prelude(head.encoding, grammar, head.start, details)

    def parser(self, prelude: Prelude, name: str) -> Parser:
        return JsonParser(prelude, name, self.columns)


def _is_one_document(texts: list[str], values: list[Any]) -> bool:
    """Its lines would be misread: an array as one record, or a few inner lines as all there is."""
    if len(texts) == 1:
        return bool(values) and isinstance(values[0], list) and texts[0][1:].lstrip()[:1] == "{"
    is_indented = texts[0] in ("{", "[{") and texts[1].startswith('"')
    return is_indented or texts[0] == "[" or (texts[0].startswith("[{") and texts[0].endswith(","))


class JsonFormat(TextFormat):
    reader = "read_json"

    def prelude(self, head: Head) -> Prelude:
        while not (text := self._start_of(head)).strip(_SPACE + "[") and head.extend(
            len(text) + 64
        ):
            pass
        if not text:
            head.check()
            raise FormatError("line 1 is not JSON: the file is empty; fetch or write it again")
        opening = re.match(r"[ \t\r\n]*\[", text)
        if "whole" in self._cuts or not opening:
            return Prelude(head.encoding, head.grammar(Kind.WHOLE), head.start)
        is_empty = head.is_whole and text[opening.end() :].strip(_SPACE) == "]"
        passed = text if is_empty else opening[0]
        offset = head.start.offset + len(passed.encode(head.encoding))
        grammar = head.grammar(Kind.LINES if is_empty else Kind.JSON_ARRAY)
        return Prelude(head.encoding, grammar, Place(offset, 1 + count_line_ends(passed)))

    @staticmethod
    def _start_of(head: Head) -> str:
        return head.data[head.start.offset :].decode(head.encoding, "replace")

    def parser(self, prelude: Prelude, name: str) -> Parser:
        return JsonParser(prelude, name, None)


def _quick_values(texts: list[str]) -> list[Any]:
    """Return msgspec's values, with None for each record that Python's parser must judge.

    It is a call deeper than that parser, so msgspec reaches the recursion limit no later.
    """
    values: list[Any] = []
    # What it refuses, such as NaN, tends to recur, so the rest are not tried.
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        if max(map(len, texts), default=0) <= _MOST_QUICK_CHARS:
            values += map(_decode, texts)  # An error leaves the values before it.
        else:
            values += (_decode(text) if len(text) <= _MOST_QUICK_CHARS else None for text in texts)
    return values + [None] * (len(texts) - len(values))


class JsonParser(Parser):
    def __init__(self, prelude: Prelude, name: str, columns: list[str] | None) -> None:
        super().__init__(prelude, name)
        self.columns = columns
        keys = prelude.details.get("keys")
        if keys and (absent := [column for column in columns or () if column not in keys]):
            self.warning = (
                f"its first records have no key {absent[0]!r}, which columns= asks for, so they "
                f"give None for it; they have {keys[:20]}"
            )

    def parse(self, texts: list[str]) -> list[Any]:
        values = _quick_values(texts)
        for at in [at for at, value in enumerate(values) if value is None]:
            try:
                value, end = _scan(text := texts[at], 0)
            except (StopIteration, ValueError, RecursionError):
                end = -1
            values[at] = value if end == len(text) else self._parse_carefully(text)
        if (columns := self.columns) is None:
            return values
        try:
            return [{column: value.get(column) for column in columns} for value in values]
        except AttributeError:
            text = next(t for t, v in zip(texts, values, strict=True) if not isinstance(v, dict))
            raise BadRecord(
                f"is no JSON object, so it has no columns: {quoted(text)}; leave out columns="
            ) from None

    def _parse_carefully(self, text: str) -> Any:
        text = text.removeprefix("\ufeff")  # Files that `cat` has joined keep their marks.
        if not text and self.grammar.kind == Kind.JSON_ARRAY:
            raise BadRecord("is not JSON: an element is missing; remove the trailing comma")
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            before, after = text[: error.pos], text[error.pos :]
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            where = f"at {quoted(after, 30)}" if after.strip() else f"after {quoted(before[-30:])}"
            problem = f"is not JSON: {cause}, {where}; {self._fix(before, after, cause)}"
            raise BadRecord(problem, count_line_ends(before)) from None
        except RecursionError:
            raise BadRecord("is nested too deeply for Python's JSON parser") from None
        except ValueError as error:
            raise BadRecord(f"has a number that Python refuses: {error}") from None

    def _fix(self, before: str, after: str, cause: str) -> str:
        is_line = self.grammar.kind == Kind.LINES
        follows_comma = before.rstrip().endswith(",")
        if after.startswith(("//", "/*", "#")):
            fix = "remove the comment"
        elif after.startswith("```"):
            fix = "remove the Markdown code fence"
        elif after.startswith("'"):
            fix = "write strings in double quotes, as json.dumps does"
        elif after.strip() == "," or (follows_comma and after.startswith(("]", "}"))):
            fix = "remove the trailing comma"
        elif cause == "Extra data" and not is_line:
            fix = "if each line is a record, use sn.read_jsonl"
        else:
            fix = "correct it"
        return fix + (", or pass on_error='skip'" if is_line else "")
