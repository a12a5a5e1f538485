"""Reads figures from what a program printed."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

from quantledger.errors import BadInput
from quantledger.formats.strict_json import parse_json
from quantledger.gates.metric_paths import dig
from quantledger.schemas.program import JSON_PATH

SEARCHED_BYTES = 16 * 2**20
"""Of the end of each stream."""


def read_figures(sources: Mapping[str, str], printed: str, logged: str) -> dict[str, float | None]:
    """Each pattern's last match, or each JSON path's value. None if that is no finite number."""
    figures = {}
    for name, source in sources.items():
        if source.startswith(JSON_PATH):
            path = re.sub(r"\[(\d+)\]", r".\1", source.removeprefix(JSON_PATH))
            value = dig(_last_json(printed), path)
        else:
            pattern = re.compile(source, re.MULTILINE)
            value = (pattern.findall(printed) or pattern.findall(logged) or [None])[-1]
        figures[name] = _number(value)
    return figures


def _last_json(printed: str) -> object:
    """The document that ends the output, after any lines of progress."""
    starts = [found.start() for found in re.finditer(r"^\ufeff?\{", printed, re.MULTILINE)]
    for start in [0, *starts[-1:]]:
        with suppress(BadInput):
            return parse_json(printed[start:].encode(), "The output")
    return None


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(value)):
            return number
    return None
