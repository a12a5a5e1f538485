"""JSON with one meaning: read strictly, and written canonically (RFC 8785) for hashing."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, NoReturn

import rfc8785

from quantledger.errors import BadInput
from quantledger.formats.files import read_whole, too_large
from quantledger.formats.parse_limits import parse_shallow, require_few_values

MAX_BYTES = 256 << 20
MAX_VALUES = 1 << 24
MAX_DEPTH = 100
VALUE_MARKS = ",[{"


def read_json(path: Path) -> Any:
    return parse_json(read_whole(path, MAX_BYTES, "JSON"), str(path))


def parse_json(data: bytes | str, name: str) -> Any:
    """Refuse duplicate keys, NaN and infinity, where parsers disagree."""
    return parse_within_limits(
        data,
        name,
        object_pairs_hook=_unique_keys,
        parse_constant=_refuse_number,
        parse_float=_finite,
        parse_int=_integer,
    )


def parse_within_limits(data: bytes | str, name: str, **hooks: Any) -> Any:
    """Without hooks, this is for files that Python wrote for itself, and that may hold Infinity."""
    if len(data) > MAX_BYTES:
        raise too_large(name, MAX_BYTES, "JSON")
    if not data:
        raise BadInput(f"{name} is empty.")
    require_few_values(data, VALUE_MARKS, MAX_VALUES, name)
    try:
        return parse_shallow(lambda: json.loads(data, **hooks), MAX_DEPTH, name)
    except ValueError as error:
        raise BadInput(f"{name} is not valid JSON: {error}.") from None


def canonical(value: Any) -> bytes:
    try:
        return rfc8785.dumps(value)
    except (rfc8785.CanonicalizationError, UnicodeError) as error:
        raise BadInput(f"A value cannot be recorded as JSON: {error}.") from None


def digest_json(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


def _refuse_number(text: str) -> NoReturn:
    raise ValueError(f"{text[:30]} is not a finite number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse_number(text)


def _integer(text: str) -> int | float:
    # Canonical JSON has only doubles, and writes 1e20 without a point or an exponent.
    return number if abs(number := int(text)) < 2**53 else _finite(text)
