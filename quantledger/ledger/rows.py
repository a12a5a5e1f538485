"""How a record lies in its row, and whether a row still holds the record that was put there."""

import hashlib
from collections.abc import Mapping
from sqlite3 import Row
from typing import Any

from pydantic import ValidationError

from quantledger.errors import BadInput
from quantledger.formats.strict_json import parse_json
from quantledger.ledger.keys import recipe_of
from quantledger.schemas.record import Record


def index_columns(record: Record) -> dict[str, Any]:
    return {
        "hash": record.hash,
        "number": record.number,
        "attempt": record.id,
        "stage": record.stage,
        "recipe": recipe_of(record, record.inputs),
        "outcome": record.outcome,
    }


def mentioned(record: Record) -> set[tuple[str, bool]]:
    """Each digest, and whether the record produced it."""
    read = {(artifact.sha256, False) for artifact in record.inputs.values()}
    outputs = record.outputs.values()
    written = [each.sha256 for each in outputs] + [m.sha256 for o in outputs for m in o.members]
    return read | {(sha256, True) for sha256 in written}


def intact(row: Row | Mapping[Any, Any]) -> Record | None:
    """The row's record, unless it was edited."""
    body = row["body"]
    if not isinstance(body, str) or hashlib.sha256(body.encode()).hexdigest() != row["hash"]:
        return None
    try:
        record = Record.model_validate(parse_json(body, "A record") | {"hash": row["hash"]})
    except (BadInput, ValidationError, TypeError):
        return None
    same = all(row[column] == value for column, value in index_columns(record).items())
    return record if same else None
