"""Opens SQLite so that many processes can share it, on any file system with working locks."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, StaticPool, create_engine
from sqlalchemy.exc import DBAPIError

from quantledger.errors import BadInput, StageFailed

BUSY_SECONDS = 120


class Database:
    """Keeps SQLite's rollback journal: WAL mode corrupts files on network file systems."""

    def __init__(self, path: Path | None) -> None:
        """With no path, it lives in memory."""
        self.path = path
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=StaticPool)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path or ":memory:", BUSY_SECONDS, isolation_level=None)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                # A writer that began as a reader would fail at once instead of waiting its turn.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except DBAPIError as error:
            full = getattr(error.orig, "sqlite_errorname", "") == "SQLITE_FULL"
            action = "written" if write else "read"
            refusal = StageFailed if full else BadInput
            raise refusal(f"{self.path} cannot be {action}: {error.orig}.") from None

    def close(self) -> None:
        self._engine.dispose()
