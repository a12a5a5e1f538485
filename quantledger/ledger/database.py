"""Opens SQLite so that many processes can share it, on any file system with working locks."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.errors import BadInput, Refused, StageFailed

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

BUSY_SECONDS = 120
_REFUSALS = {
    sqlite3.SQLITE_BUSY: StageFailed,
    sqlite3.SQLITE_CORRUPT: Refused,
    sqlite3.SQLITE_FULL: StageFailed,
    sqlite3.SQLITE_IOERR: StageFailed,
}
_NO_LOCKS = "its file system has no working locks; choose another with --workspace."
_ADVICE = {
    # SQLite reports a network file system without a lock service as busy too.
    sqlite3.SQLITE_BUSY: f" Another program holds it, or {_NO_LOCKS}",
    sqlite3.SQLITE_IOERR_LOCK: f" It seems that {_NO_LOCKS}",
    sqlite3.SQLITE_IOERR_RDLOCK: f" It seems that {_NO_LOCKS}",
    sqlite3.SQLITE_READONLY_ROLLBACK: " Undoing a write that was cut short needs write access.",
}


class Database:
    """Keeps SQLite's rollback journal: WAL mode corrupts files on network file systems."""

    def __init__(self, path: Path | None) -> None:
        """With no path, it is private, and lives in memory until it grows large."""
        self.path = path
        with self._explained("opened"):
            self._driver = sqlite3.connect(path or "", timeout=BUSY_SECONDS, isolation_level=None)

    def rows(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        """Straight from the driver: importing SQLAlchemy would add half to the time of `status`."""
        with self._explained("read"):
            cursor = self._driver.cursor()
            cursor.row_factory = sqlite3.Row
            return cursor.execute(query, parameters).fetchall()

    def write_rows(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        with self._explained("written"), self._driver:
            self._driver.execute("BEGIN IMMEDIATE")
            self._driver.executemany(statement, rows)

    @contextmanager
    def writing(self) -> Iterator["Connection"]:
        """One transaction, which survives a loss of power once it has ended."""
        # By default the journal's removal, which is the commit, is not synced. On macOS nothing is.
        self.rows("PRAGMA synchronous = EXTRA")
        self.rows("PRAGMA fullfsync = ON")
        with self._explained("written"), self._connected() as connection:
            # A writer that began as a reader would fail at once, and not wait its turn.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator["Connection"]:
        """A copy for long reads. No writer could commit while they held the file itself."""
        with self._explained("read"), closing(Database(None)) as copy:
            with self._driver:
                # The lock is taken first, because `backup` would wait for it without end.
                self._driver.execute("BEGIN").execute("SELECT 1 FROM sqlite_master").fetchall()
                self._driver.backup(copy._driver)
            with copy._connected() as connection:
                yield connection

    @contextmanager
    def _connected(self) -> Iterator["Connection"]:
        from sqlalchemy.exc import DBAPIError

        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            raise error.orig or error from None

    @cached_property
    def _engine(self) -> "Engine":
        from sqlalchemy import StaticPool, create_engine

        return create_engine("sqlite://", creator=lambda: self._driver, poolclass=StaticPool)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)  # extended; its low byte is the family
            message = f"{self.path} cannot be {action}: {error}.{_ADVICE.get(code, '')}"
            raise _REFUSALS.get(code & 0xFF, BadInput)(message) from None

    def close(self) -> None:
        self._driver.close()
