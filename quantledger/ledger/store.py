"""The append-only store of records.

Each record that was made here carries the hash of the one before it. Imported records keep their
own chains, and a record of this ledger's chain names their heads. Nothing is handed out that does
not match its hash and its place in the chain.
"""

from collections.abc import Iterator
from pathlib import Path
from sqlite3 import Row

from quantledger.errors import BadInput, Refused
from quantledger.ledger.database import Database
from quantledger.ledger.rows import intact
from quantledger.schemas.record import Attempt, Entry, Head

REVISIONS = ("0001",)
"""Of the migrations, oldest first."""

_LONGEST_PAGE = 4096


class Ledger:
    def __init__(self, path: Path | None) -> None:
        """With no path, a ledger that stays empty."""
        self.database = Database(path)
        if path is None or (revision := self._revision()) == REVISIONS[-1]:
            return
        if revision is not None and revision not in REVISIONS:
            raise BadInput(f"{path} was written by a newer quantledger. Upgrade to open it.")
        from quantledger.ledger.migrations import upgrade

        upgrade(self.database)

    def _rows(self, query: str, *parameters: object) -> list[Row]:
        return self.database.rows(query, *parameters) if self.database.path else []

    def _revision(self) -> str | None:
        if not self._rows("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"):
            return None
        return next((row[0] for row in self._rows("SELECT version_num FROM alembic_version")), None)

    def append(self, attempt: Attempt) -> Entry:
        from quantledger.ledger.chain import extend_chain

        with self.database.writing() as connection:
            return extend_chain(connection, attempt)

    def head(self) -> Head | None:
        query = "SELECT number, hash FROM records WHERE origin IS NULL ORDER BY number DESC LIMIT 1"
        return next(
            (Head(number=number, hash=digest) for number, digest in self._rows(query)), None
        )

    def results(self, recipe: str) -> Iterator[Entry]:
        """The successful records of one piece of work, newest first."""
        return self._newest_first("recipe = ? AND outcome = 'succeeded'", recipe)

    def last_attempt(self, recipe: str) -> Entry | None:
        return next(self._newest_first("recipe = ?", recipe), None)

    def last_result(self, stage: str) -> Entry | None:
        return next(self._newest_first("stage = ? AND outcome = 'succeeded'", stage), None)

    def history(self, stage: str | None = None) -> Iterator[Entry]:
        return self._newest_first("1") if stage is None else self._newest_first("stage = ?", stage)

    def mentioning(self, sha256: str, *, produced: bool) -> Iterator[Entry]:
        """The records that wrote, or that read, a file or an artifact."""
        found = "id IN (SELECT record FROM mentions WHERE sha256 = ? AND produced = ?)"
        return self._newest_first(found, sha256, produced)

    def produced(self, sha256: str) -> bool:
        return bool(
            self._rows("SELECT 1 FROM mentions WHERE sha256 = ? AND produced LIMIT 1", sha256)
        )

    def has_results(self, plan: str) -> bool:
        found = "outcome = 'succeeded' AND json_extract(body, '$.plan') = ?"
        return bool(self._rows(f"SELECT 1 FROM records WHERE {found} LIMIT 1", plan))

    def seconds_spent(self, plan: str) -> float:
        """By every attempt, whatever became of it."""
        query = "SELECT total(json_extract(body, '$.seconds')) FROM records"
        query += " WHERE json_extract(body, '$.plan') = ?"
        return sum(row[0] for row in self._rows(query, plan))

    def of_attempt(self, attempt: str) -> Entry | None:
        return next(self._newest_first("attempt = ?", attempt), None)

    def find(self, label: str) -> Entry:
        """By number, or by the start of a hash."""
        label = label.strip().removeprefix("#").lower()
        if label.isdecimal() and len(label) < 12:
            matches = self._newest_first("origin IS NULL AND number = ?", int(label))
        else:
            matches = self._newest_first("hash BETWEEN ? AND ?", label, label + "g")
        entry = next(matches, None)
        if entry is None or next(matches, None):
            fault = "More than one" if entry else "No"
            raise BadInput(f'{fault} record matches "{label}". `quantledger log` lists them.')
        return entry

    def _newest_first(self, condition: str, *parameters: object) -> Iterator[Entry]:
        """In growing pages: a caller often wants only the first, and must not hold a lock."""
        query = f"SELECT * FROM records WHERE {condition} AND id < ? ORDER BY id DESC LIMIT ?"
        before, size = 2**63 - 1, 1
        while True:
            rows = self._rows(query, *parameters, before, size)
            yield from map(self._trusted, rows)
            if len(rows) < size:
                return
            before, size = rows[-1]["id"], min(size * 16, _LONGEST_PAGE)

    def _trusted(self, row: Row) -> Entry:
        record = intact(row)
        # A record that was edited and hashed again no longer matches its successor.
        query = "SELECT instr(body, ?) FROM records WHERE origin IS NULL AND number = ? + 1"
        if record is not None and row["origin"] is None:
            linked = self._rows(query, f'"previous":"{record.hash}"', record.number)
            record = record if all(found for (found,) in linked) else None
        if record is None:
            raise Refused(
                f"Record {row['number']} of the ledger, or the one after it, was altered."
                " Run `quantledger ledger check` to see the damage."
            )
        return Entry(record=record, origin=row["origin"])

    def close(self) -> None:
        self.database.close()
