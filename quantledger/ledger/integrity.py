"""Finds edited, removed, reordered and inserted records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, select

from quantledger.ledger.exchange import IMPORT_KIND, Imported
from quantledger.ledger.rows import intact, mentioned
from quantledger.ledger.store import Ledger
from quantledger.ledger.tables import mentions, records
from quantledger.schemas.receipt import AuditPredicate
from quantledger.schemas.record import NO_PREVIOUS, Head


@dataclass(frozen=True)
class Integrity:
    records: int
    problems: list[str]


@dataclass(frozen=True)
class _Place:
    number: int
    previous: str | None
    """None if the record was edited, so that its link cannot be read."""
    origin: str | None


def check(ledger: Ledger, receipts: Sequence[AuditPredicate] = ()) -> Integrity:
    """A chain cannot show a rewritten history by itself. An earlier receipt can."""
    if ledger.database.path is None:
        return Integrity(0, [problem for receipt in receipts for problem in _against(receipt, {})])
    places: dict[str, _Place] = {}
    imports: list[Imported] = []
    problems = []
    with ledger.database.snapshot() as connection:
        indexed = _indexed_digests(connection)
        last_id = 0
        for row in connection.execute(select(records).order_by(records.c.id)):
            record = intact(row._mapping)
            last_id = row.id
            if row.hash in places:
                problems.append(f"Record {row.number} was inserted a second time.")
            places[row.hash] = _Place(row.number, record.previous if record else None, row.origin)
            digests = indexed.pop(row.id, set())
            if record is None:
                problems.append(f"Record {row.number} was edited or forged.")
            elif digests != mentioned(record):
                problems.append(f"The digest index does not match record {row.number}.")
            elif record.kind == IMPORT_KIND and row.origin is None:
                imports.append(Imported.model_validate(record.metrics))
        highest = connection.exec_driver_sql("SELECT max(seq) FROM sqlite_sequence").scalar()
    if indexed or (highest or 0) > last_id:
        problems.append("The ledger's indexes show records that it no longer holds.")
    problems += _own_chain(places)
    problems += _imported_chains(places, imports)
    for receipt in receipts:
        problems += _against(receipt, places)
    return Integrity(len(places), problems)


def _indexed_digests(connection: Connection) -> dict[int, set[tuple[str, bool]]]:
    indexed = defaultdict(set)
    for row in connection.execute(select(mentions)):
        indexed[row.record].add((row.sha256, row.produced))
    return indexed


def _own_chain(places: dict[str, _Place]) -> Iterator[str]:
    number, previous = 0, NO_PREVIOUS
    for digest, place in places.items():
        if place.origin is not None:
            continue
        if place.number != number + 1:
            yield (
                f"Record {place.number} stands where {number + 1} belongs:"
                " records were removed, reordered or inserted."
            )
        elif place.previous not in (previous, None):
            yield f"Record {place.number} does not follow record {number}: one was replaced."
        number, previous = place.number if isinstance(place.number, int) else number + 1, digest


def _imported_chains(places: dict[str, _Place], imports: list[Imported]) -> Iterator[str]:
    unclaimed = {digest for digest, place in places.items() if place.origin is not None}
    for imported in imports:
        for head in imported.heads:
            digest: str | None = head
            while digest in unclaimed:
                unclaimed.remove(digest)
                if places[digest].origin != imported.origin:
                    yield f"The origin of imported record {digest[:12]} was edited."
                digest = places[digest].previous
            if digest not in (None, NO_PREVIOUS) and digest not in places:
                yield f'Record {str(digest)[:12]}, imported from "{imported.origin}", was removed.'
    if unclaimed:
        yield f"{len(unclaimed)} records claim to be imported, but no import accounts for them."


def _against(receipt: AuditPredicate, places: dict[str, _Place]) -> Iterator[str]:
    own = {place.number for place in places.values() if place.origin is None}
    promised = [Head(number=record.number, hash=record.hash) for record in receipt.records]
    absent = [head for head in [*promised, receipt.head] if head and head.hash not in places]
    if absent:
        number = min(head.number for head in absent)
        fault = "the history was rewritten" if number in own else "the ledger's tail was cut"
        yield f"The receipt's record {number} is not in the ledger: {fault}."
