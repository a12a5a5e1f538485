"""Carries records between ledgers, as JSON Lines, with each one's chain kept as it is."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy import select

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.formats.strict_json import MAX_BYTES, canonical, parse_json
from quantledger.ledger.chain import extend_chain, insert_record
from quantledger.ledger.keys import hash_of
from quantledger.ledger.rows import intact
from quantledger.ledger.store import Ledger
from quantledger.ledger.tables import records
from quantledger.schemas.base import Model, Sha256
from quantledger.schemas.explain import explain
from quantledger.schemas.record import NO_PREVIOUS, Attempt, Record

IMPORT_KIND = "ledger-import"


class Imported(Model):
    """The metrics of the record that ties imported chains into this ledger's own."""

    origin: str
    records: int
    heads: list[Sha256]


def export_records(ledger: Ledger, destination: Path) -> int:
    count = 0
    with (
        files.replacing(destination) as partial,
        partial.open("wb") as file,
        ledger.database.snapshot() as connection,
    ):
        for row in connection.execute(select(records).order_by(records.c.id)):
            record = intact(row._mapping)
            if record is None:
                raise Refused(f"Record {row.number} was altered, so nothing was exported.")
            file.write(canonical(record.as_stored()) + b"\n")
            count += 1
    return count


def is_export_of(ledger: Ledger, path: Path) -> bool:
    """Whether the ledger holds every record in the file, so that replacing it loses none."""
    try:
        return all(ledger.of_attempt(record.id) for _, record in read_export(path))
    except (BadInput, Refused):
        return False


def import_records(ledger: Ledger, source: Path, origin: str, note: Attempt) -> int:
    """Add the records that are new, all or none, and `note` to say so. Return how many."""
    with ledger.database.writing() as connection:
        numbers = {
            row.hash: row.number
            for row in connection.execute(select(records.c.hash, records.c.number))
        }
        numbers[NO_PREVIOUS] = 0
        heads: set[str] = set()
        added = 0
        for place, record in read_export(source):
            if record.hash in numbers:
                continue
            if numbers.get(record.previous) != record.number - 1:
                raise Refused(f"{place}: the record before it is missing. Nothing was imported.")
            insert_record(connection, record, origin)
            numbers[record.hash] = record.number
            heads.discard(record.previous)
            heads.add(record.hash)
            added += 1
        if added:
            metrics = Imported(origin=origin, records=added, heads=sorted(heads)).model_dump()
            extend_chain(connection, note.model_copy(update={"metrics": metrics}))
    return added


def read_export(source: Path) -> Iterator[tuple[str, Record]]:
    """Each record, and where it stands in the file."""
    with source.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), b""), start=1):
            if not line.strip():
                continue
            place = f"{source}, line {number}"
            try:
                record = Record.model_validate(parse_json(line, place))
            except ValidationError as error:
                raise BadInput(f"{place} is not a record: {explain(error, Record)}") from None
            if hash_of(record.as_stored()) != record.hash:
                raise Refused(f"{place}: the record was edited. Nothing was imported.")
            yield place, record
