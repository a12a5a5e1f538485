"""Turns a validation error into one message that names the key and the nearest valid one."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from quantledger.errors import BadInput

Table = TypeVar("Table", bound=BaseModel)

_MOST_PROBLEMS = 100_000


def validated(model: type[Table], value: object, within: str = "") -> Table:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise BadInput(explain(error, model, within)) from None


def validated_file(model: type[Table], content: object, path: Path) -> Table:
    try:
        return validated(model, content)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a complaint about `word`."""
    known = sorted(choices)
    lowered = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(word[:200].lower(), lowered, n=1, cutoff=0.5):
        return f' Did you mean "{lowered[nearest[0]]}"?'
    return f" The choices are: {', '.join(known[:20])}." if known else ""


def explain(error: ValidationError, model: type[BaseModel], within: str = "") -> str:
    if error.error_count() > _MOST_PROBLEMS:  # listing them would take gigabytes
        return f"{within}: {error.error_count():,} values are wrong.".removeprefix(": ")
    # A misspelt key also shows as a missing one; the misspelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    parts = [str(part) for part in problem["loc"] if "[" not in str(part)]
    place = [within] if within else []
    *table, last = place + parts or [""]
    where = f"{'.'.join(table)}: " if table else ""
    match problem["type"]:
        case "extra_forbidden":
            keys = _keys(model.model_json_schema(), nested=len(parts) > 1)
            return f'{where}unknown key "{last}".{suggest(last, set(keys) - {last})}'
        case "missing":
            return f'{where}the key "{last}" is missing.'
        case "too_long":
            limit = problem["ctx"]["max_length"]
            return f"{where}{last or 'it'} has more than the limit of {limit:,} items."
        case "union_tag_not_found":
            return f'{".".join([*table, last])}: the key "kind" is missing.'
        case "union_tag_invalid":
            kind = problem["ctx"]["tag"]
            kinds = problem["ctx"]["expected_tags"].replace("'", "").split(", ")
            return f'{".".join([*table, last])}: unknown kind "{kind}".{suggest(kind, kinds)}'
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{'.'.join([*table, last])}: {message}.".removeprefix(": ")


def _keys(schema: dict[str, Any], nested: bool) -> Iterator[str]:
    for table in schema.get("$defs", {}).values() if nested else [schema]:
        yield from table.get("properties", {})
