"""Adds records to the ledger's tables. Nothing here, or anywhere, changes or removes one."""

from sqlalchemy import Connection, insert, select

from quantledger.formats.strict_json import canonical
from quantledger.ledger.keys import hash_of
from quantledger.ledger.rows import index_columns, mentioned
from quantledger.ledger.tables import mentions, records
from quantledger.schemas.record import NO_PREVIOUS, Attempt, Entry, Record


def extend_chain(connection: Connection, attempt: Attempt) -> Entry:
    own = select(records.c.number, records.c.hash).where(records.c.origin.is_(None))
    last = connection.execute(own.order_by(records.c.number.desc()).limit(1)).first()
    number, previous = last or (0, NO_PREVIOUS)
    fields = attempt.model_dump(mode="json")
    fields.update(number=number + 1, previous=previous)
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
