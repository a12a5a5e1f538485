"""JSON with one meaning: read strictly, and written canonically (RFC 8785) for hashing."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, NoReturn

import rfc8785

from quantledger.errors import BadInput

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit for JSON, {MAX_BYTES // 2**20} MiB.")
    return parse_json(path.read_bytes(), str(path))


def parse_json(data: bytes | str, name: str) -> Any:
    """Refuse duplicate keys, NaN, infinity and deep nesting, where parsers disagree."""
    try:
        value = json.loads(
            data,
            object_pairs_hook=_unique_keys,
            parse_constant=_refuse_number,
            parse_float=_finite,
            parse_int=_integer,
        )
        _limit_depth(value)
    except RecursionError:
        raise BadInput(f"{name} is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise BadInput(f"{name} is not valid JSON: {error}.") from None
    return value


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


def _limit_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        tables = [item for item in level if isinstance(item, dict | list)]
        if not tables:
            return
        level = [v for table in tables for v in (table.values() if type(table) is dict else table)]
    raise RecursionError
