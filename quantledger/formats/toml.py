"""TOML, as plans are written."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.formats.files import read_text
from quantledger.formats.parse_limits import parse_shallow, require_few_values, too_deep

MAX_BYTES = 4 << 20
MAX_VALUES = 1 << 18
MAX_DEPTH = 32

_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# tomllib takes time and memory by the square of the parts in a dotted key.
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{MAX_DEPTH}}}")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, MAX_BYTES, "a plan"), str(path))


def parse_toml(text: str, name: str) -> dict[str, Any]:
    require_few_values(text, ",.=[", MAX_VALUES, name)
    if _DEEP_KEY.search(text):
        raise too_deep(name, MAX_DEPTH)
    try:
        return parse_shallow(lambda: tomllib.loads(text), MAX_DEPTH, name)
    except ValueError as error:
        raise BadInput(f"{name} is not valid TOML: {error}.{_look_alike(text, error)}") from None


def _look_alike(text: str, error: ValueError) -> str:
    """Text from a web page has spaces and quotes that look right and are not."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f" That is a {unicodedata.name(found, ascii(found))}."
