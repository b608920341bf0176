"""Converts the fields of typed CSV columns. What could mean two things is refused."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from spdl_nodes.engine.errors import describe

TYPES = (str, int, float, bool, date, datetime)

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
# "12.0" is how pandas writes an integer beside a gap. "1.000" may be a thousand.
_WHOLE = re.compile(r"([+-]?\d+)(?:\.00?)?", re.ASCII)
_WHOLE_WITH_ZEROS = re.compile(r"([+-]?\d+)(?:\.0+)?", re.ASCII)
_GROUPED_BY_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}", re.ASCII)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d.*)?", re.ASCII)
_DAY_AND_MONTH = re.compile(r"\d\d?([/.-])\d\d?\1(\d\d(?:\d\d)?)\b.*")
_LIKE_NULL = re.compile(r"#.*|n/?a|nan|null|none|nil|nat|\\n|[-?.]+", re.IGNORECASE)


@dataclass(frozen=True)
class Notation:
    """How typed values are written. None is an option that the user has left out."""

    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    nulls: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {describe(self.decimal)}")
        if self.thousands not in (None, ",", ".", " ", "'", "_"):
            raise ValueError(f'thousands must be one of ",. \'_", got {describe(self.thousands)}')
        if self.thousands == (self.decimal or "."):
            raise ValueError(
                f"{self.thousands!r} cannot be both thousands= and the decimal mark; pass "
                f"decimal={'.' if self.thousands == ',' else ','!r}"
            )
        if not isinstance(self.date_format, str | None) or "%" not in (self.date_format or "%"):
            raise ValueError(
                f"date_format must be like '%d/%m/%Y', as for strptime, got {self.date_format!r}"
            )

    @property
    def is_default(self) -> bool:
        return self.decimal != "," and not self.thousands and not self.date_format


class Converter:
    """Gives the value of a field of one type, or raises a `ValueError` that says what to do."""

    def __init__(self, kind: type, notation: Notation, doubts_point: bool) -> None:
        """If it `doubts_point`, nothing shows whether 1.234 is about one or over a thousand."""
        self._kind, self._notation, self._doubts_point = kind, notation, doubts_point
        self._nulls = {"", *(null.strip() for null in notation.nulls)}
        readers = {int: self._int, float: self._float, bool: self._bool}
        self._read: Callable[[str], Any] = readers.get(kind, self._date)
        mark = (
            "[ \u00a0\u202f]" if notation.thousands == " " else re.escape(notation.thousands or "")
        )
        self._groups = re.compile(rf"[+-]?\d{{1,3}}(?:{mark}\d\d)*(?:{mark}\d{{3}})+(?!\d)")
        self._mark = re.compile(mark)

    @property
    def shortcut(self) -> str:
        """Which fields the native parser may convert by itself."""
        if any(re.fullmatch(r"-?[\d.]+", null) for null in self._nulls):
            return " "
        if self._kind is float and self._notation.decimal != "," and not self._doubts_point:
            return "f"
        return "i" if self._kind is int else " "

    def __call__(self, field: str) -> Any:
        if (text := field.strip()) in self._nulls:
            return None
        try:
            return self._read(text)
        except (ValueError, KeyError):
            raise ValueError(self._advice(text)) from None

    def _number(self, text: str) -> str:
        """Return it as Python writes numbers."""
        text = text.replace("\N{MINUS SIGN}", "-")
        if self._notation.thousands and (grouped := self._groups.match(text)):
            text = self._mark.sub("", grouped[0]) + text[grouped.end() :]
        if not text.isascii() or "_" in text:
            raise ValueError
        if self._notation.decimal != ",":
            return text
        if "." in text:
            raise ValueError
        return text.replace(",", ".")

    def _int(self, text: str) -> int:
        pattern = _WHOLE_WITH_ZEROS if self._notation.decimal else _WHOLE
        if not (whole := pattern.fullmatch(self._number(text))):
            raise ValueError
        return int(whole[1])

    def _float(self, text: str) -> float:
        if self._doubts_point and _GROUPED_BY_POINT.fullmatch(text):
            raise ValueError
        return float(self._number(text))

    def _bool(self, text: str) -> bool:
        return _BOOLEANS[text.lower()]

    def _date(self, text: str) -> date:
        if pattern := self._notation.date_format:
            moment = datetime.strptime(text, pattern)
            return moment.date() if self._kind is date else moment
        if not _ISO.fullmatch(text):
            raise ValueError
        return (date if self._kind is date else datetime).fromisoformat(text)

    def _advice(self, text: str) -> str:
        refusal = f"which is no {self._kind.__name__}"
        if _LIKE_NULL.fullmatch(text):
            return f"{refusal}; if it stands for a missing value, pass nulls=[{text!r}]"
        if self._kind is bool:
            return f"{refusal}: only true, false, 1 and 0 are; leave the column out of types="
        if self._kind in (date, datetime):
            return self._date_advice(text, refusal)
        decimal = self._notation.decimal
        if _GROUPED_BY_POINT.fullmatch(text) and not decimal:
            return (
                "whose point may be a decimal point or separate thousands; pass decimal='.', or "
                "decimal=',' and thousands='.'"
            )
        marks = "".join(re.findall(r"\D", text.lstrip("+-")))
        if re.fullmatch(r"[+-]?\d[\d,.'\s]*", text, re.ASCII) or re.fullmatch(r"\s+[,.]?", marks):
            if marks[:1].isspace() or marks[:1] == "'":
                comma = " and decimal=','" if "," in marks else ""
                mark = "'" if marks[0] == "'" else " "
                return f"{refusal} as it is written; pass thousands={mark!r}{comma}"
            if marks != (decimal or "."):
                return f"{refusal} as it is written; {_mark_advice(marks, decimal)}"
        if self._kind is int and re.fullmatch(r"[+-]?[\d.,]+(?:[eE][+-]?\d+)?", text, re.ASCII):
            return f"{refusal}; give the column the type float in types="
        return f"{refusal}; correct it, list it in nulls=, or leave the column out of types="

    def _date_advice(self, text: str, refusal: str) -> str:
        if pattern := self._notation.date_format:
            return f"{refusal} of date_format={pattern!r}; correct one of them"
        if found := _DAY_AND_MONTH.fullmatch(text):
            day_first = found[1].join(["%d", "%m", "%Y" if len(found[2]) == 4 else "%y"])
            month_first = day_first.replace(f"%d{found[1]}%m", f"%m{found[1]}%d")
            return (
                "and the order of day and month is not guessed; pass "
                f"date_format={day_first!r} or {month_first!r}, with any time after it"
            )
        if self._kind is date and _ISO.fullmatch(text) and text[10:]:
            return f"{refusal}; give the column the type datetime in types="
        return f"{refusal} like 2024-01-31; pass date_format=, as for strptime"


def _mark_advice(marks: str, decimal: str | None) -> str:
    if marks.startswith(".") and marks != ".":
        return "pass decimal=',' and thousands='.'"
    if marks == ".":
        return "if the point separates thousands, pass thousands='.', and else decimal='.'"
    if marks == "," and not decimal:
        return "pass decimal=',' for a decimal comma, or thousands=',' if it separates thousands"
    return "pass thousands=',' if the commas separate thousands, and else decimal=','"
