"""The append-only store of records.

Each record that was made here carries the hash of the one before it. Imported records keep their
own chains, and a record of this ledger's chain names their heads. Nothing is handed out that does
not match its hash and its place in the chain.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from sqlalchemy import ColumnElement, Connection, Row, insert, select, true

from quantledger.errors import BadInput, Refused
from quantledger.formats.strict_json import canonical, parse_json
from quantledger.ledger.database import Database
from quantledger.ledger.keys import hash_of, recipe_of
from quantledger.ledger.tables import REVISION, mentions, metadata, records
from quantledger.schemas.record import NO_PREVIOUS, Attempt, Entry, Head, Record

_LOCAL = records.c.origin.is_(None)
_SUCCEEDED = records.c.outcome == "succeeded"
_PAGE = 16


class Ledger:
    def __init__(self, path: Path | None) -> None:
        """With no path, an empty ledger that is never saved."""
        self.database = Database(path)
        if path is None:
            with self.database.transaction(write=True) as connection:
                metadata.create_all(connection)
        elif self._revision() != REVISION:
            from quantledger.ledger.migrations import upgrade

            upgrade(self.database)

    def _revision(self) -> str | None:
        with self.database.transaction() as connection:
            ask = connection.exec_driver_sql
            if not ask("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").scalar():
                return None
            return ask("SELECT version_num FROM alembic_version").scalar_one_or_none()

    def append(self, attempt: Attempt) -> Entry:
        with self.database.transaction(write=True) as connection:
            return extend_chain(connection, attempt)

    def head(self) -> Head | None:
        with self.database.transaction() as connection:
            return _head(connection)

    def results(self, recipe: str) -> Iterator[Entry]:
        """The successful records of one piece of work, newest first."""
        return self._newest_first((records.c.recipe == recipe) & _SUCCEEDED)

    def last_attempt(self, recipe: str) -> Entry | None:
        return next(self._newest_first(records.c.recipe == recipe), None)

    def history(self, stage: str | None = None, *, succeeded: bool = False) -> Iterator[Entry]:
        named = true() if stage is None else records.c.stage == stage
        return self._newest_first(named & _SUCCEEDED if succeeded else named)

    def mentioning(self, sha256: str, *, produced: bool) -> Iterator[Entry]:
        """The records that wrote, or that read, a file or an artifact."""
        found = (mentions.c.sha256 == sha256) & (mentions.c.produced == produced)
        return self._newest_first(records.c.id.in_(select(mentions.c.record).where(found)))

    def produced(self, sha256: str) -> bool:
        query = select(mentions.c.record).filter_by(sha256=sha256, produced=True).limit(1)
        with self.database.transaction() as connection:
            return connection.scalar(query) is not None

    def of_attempt(self, attempt: str) -> Entry | None:
        return next(self._newest_first(records.c.attempt == attempt), None)

    def with_hash(self, prefix: str) -> Iterator[Entry]:
        return self._newest_first(records.c.hash.between(prefix, prefix + "g"))

    def find(self, label: str) -> Entry:
        """By number, or by the start of a hash."""
        label = label.strip().removeprefix("#").lower()
        if label.isdecimal() and len(label) < 12:
            matches = self._newest_first(_LOCAL & (records.c.number == int(label)))
        else:
            matches = self.with_hash(label)
        entry = next(matches, None)
        if entry is None or next(matches, None):
            fault = "More than one" if entry else "No"
            raise BadInput(f'{fault} record matches "{label}". `quantledger log` lists them.')
        return entry

    def _newest_first(self, condition: ColumnElement[bool]) -> Iterator[Entry]:
        """In growing pages: a caller often wants only the first, and must not hold a lock."""
        query = select(records).where(condition).order_by(records.c.id.desc())
        older, size = query, 1
        while True:
            with self.database.transaction() as connection:
                rows = connection.execute(older.limit(size)).all()
                entries = [_trusted(connection, row) for row in rows]
            yield from entries
            if len(rows) < size:
                return
            older, size = query.where(records.c.id < rows[-1].id), min(size * _PAGE, 4096)

    def close(self) -> None:
        self.database.close()


def extend_chain(connection: Connection, attempt: Attempt) -> Entry:
    head = _head(connection) or Head(number=0, hash=NO_PREVIOUS)
    fields = attempt.model_dump(mode="json")
    fields.update(number=head.number + 1, previous=head.hash)
    record = Record.model_validate(fields | {"hash": hash_of(fields)})
    insert_record(connection, record, origin=None)
    return Entry(record=record)


def insert_record(connection: Connection, record: Record, origin: str | None) -> None:
    body = {field: value for field, value in record.as_stored().items() if field != "hash"}
    row = index_columns(record) | {"origin": origin, "body": canonical(body).decode()}
    row_id = connection.execute(insert(records), row).lastrowid
    if digests := mentioned(record):
        rows = [{"sha256": sha256, "produced": made, "record": row_id} for sha256, made in digests]
        connection.execute(insert(mentions), rows)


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


def intact(row: Row[Any]) -> Record | None:
    """The row's record, unless it was edited."""
    if not isinstance(row.body, str) or hashlib.sha256(row.body.encode()).hexdigest() != row.hash:
        return None
    try:
        record = Record.model_validate(parse_json(row.body, "A record") | {"hash": row.hash})
    except (BadInput, ValidationError, TypeError):
        return None
    same = all(getattr(row, column) == value for column, value in index_columns(record).items())
    return record if same else None


def _trusted(connection: Connection, row: Row[Any]) -> Entry:
    record = intact(row)
    if record is not None and row.origin is None:
        # A record that was edited and hashed again no longer matches its successor.
        query = "SELECT body FROM records WHERE origin IS NULL AND number = ?"
        successor = connection.exec_driver_sql(query, (row.number + 1,)).scalar()
        if successor is not None and f'"previous":{json.dumps(row.hash)}' not in str(successor):
            record = None
    if record is None:
        raise Refused(
            f"Record {row.number} of the ledger, or the one after it, was altered."
            " Run `quantledger ledger check` to see the damage."
        )
    return Entry(record=record, origin=row.origin)


def _head(connection: Connection) -> Head | None:
    query = select(records.c.number, records.c.hash).where(_LOCAL)
    row = connection.execute(query.order_by(records.c.number.desc()).limit(1)).first()
    return None if row is None else Head(number=row.number, hash=row.hash)
