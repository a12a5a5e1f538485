"""Figures and names as text, the same in every report and on the terminal."""

import re
from dataclasses import dataclass

from quantledger.schemas.metrics import Interval

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def printable(text: str) -> str:
    """One line that cannot move a cursor, change a colour or turn the text around."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def figure(value: float | None, interval: Interval | None = None, form: str = ".4g") -> str:
    if value is None:
        return "-"
    span = f" [{interval.low:{form}}, {interval.high:{form}}]" if interval else ""
    return f"{value:{form}}{span}"
