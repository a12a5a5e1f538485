"""Opens SQLite so that many processes can share it, on any file system with working locks."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.errors import BadInput, Refused, StageFailed

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

BUSY_SECONDS = 120
_REFUSALS = {"SQLITE_FULL": StageFailed, "SQLITE_CORRUPT": Refused}


class Database:
    """Keeps SQLite's rollback journal: WAL mode corrupts files on network file systems."""

    def __init__(self, path: Path | None) -> None:
        """With no path, it lives in memory."""
        self.path = path
        with self._explained("opened"):
            self._driver = sqlite3.connect(path or ":memory:", BUSY_SECONDS, isolation_level=None)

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
    def transaction(self, *, write: bool = False) -> Iterator["Connection"]:
        from sqlalchemy.exc import DBAPIError

        with self._explained("written" if write else "read"):
            try:
                with self._engine.begin() as connection:
                    # A writer that began as a reader would fail at once, and not wait its turn.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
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
            refusal = _REFUSALS.get(getattr(error, "sqlite_errorname", ""), BadInput)
            raise refusal(f"{self.path} cannot be {action}: {error}.") from None

    def close(self) -> None:
        self._driver.close()
