"""Limits that JSON and TOML share. A value takes far more memory than the text that spells it."""

from collections.abc import Callable
from typing import TypeVar

from quantledger.errors import BadInput

_Value = TypeVar("_Value")


def require_few_values(text: bytes | str, marks: str, limit: int, name: str) -> None:
    """Before parsing. Each value follows one of `marks`; those inside strings count as well."""
    if len(text) <= limit:
        return
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(data.count, marks.encode())) > limit:
        raise BadInput(f"{name} holds more than the limit of {limit:,} values.")


def parse_shallow(parse: Callable[[], _Value], limit: int, name: str) -> _Value:
    try:
        value = parse()
    except RecursionError:
        raise too_deep(name, limit) from None
    level: list[object] = [value]
    for _ in range(limit + 1):
        tables = [item for item in level if isinstance(item, dict | list)]
        if not tables:
            return value
        level = [v for table in tables for v in (table.values() if type(table) is dict else table)]
    raise too_deep(name, limit)


def too_deep(name: str, limit: int) -> BadInput:
    return BadInput(f"{name} is nested deeper than the limit of {limit} levels.")
