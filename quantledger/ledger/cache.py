"""What this machine has already worked out. It holds local paths, and is safe to delete."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from quantledger.errors import QuantledgerError
from quantledger.ledger.database import Database

_TABLES = (
    "CREATE TABLE IF NOT EXISTS digests"
    " (inode TEXT PRIMARY KEY, stamp TEXT, sha256 TEXT, path BLOB) WITHOUT ROWID",
    "CREATE INDEX IF NOT EXISTS digests_by_sha256 ON digests (sha256)",
    "CREATE TABLE IF NOT EXISTS memos (name TEXT PRIMARY KEY, value TEXT)",
)


def stamp(status: os.stat_result) -> tuple[str, str]:
    """Which file it is, and which version of it. Unlike mtime, ctime cannot be set back."""
    return (
        f"{status.st_dev}:{status.st_ino}",
        f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}",
    )


class Cache:
    def __init__(self, path: Path | None) -> None:
        self._known: dict[tuple[str, str], str] = {}
        try:
            self._database = self._open(path)
        except QuantledgerError:
            # A read-only or damaged cache costs time, never a result.
            self._database = self._open(None)

    @staticmethod
    def _open(path: Path | None) -> Database:
        database = Database(path)
        with database.transaction() as connection:
            tables = connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").scalar()
        if not tables:
            with database.transaction(write=True) as connection:
                for statement in _TABLES:
                    connection.exec_driver_sql(statement)
        return database

    def digests(self, statuses: Iterable[os.stat_result]) -> list[str | None]:
        stamps = [stamp(status) for status in statuses]
        if unasked := [each for each in stamps if each not in self._known]:
            query = "SELECT sha256 FROM digests WHERE inode = ? AND stamp = ?"
            with self._database.transaction() as connection:
                found = {each: connection.exec_driver_sql(query, each).scalar() for each in unasked}
            self._known.update({each: sha256 for each, sha256 in found.items() if sha256})
        return [self._known.get(each) for each in stamps]

    def keep_digests(self, hashed: Mapping[Path, tuple[os.stat_result, str]]) -> None:
        self._known.update({stamp(status): sha256 for status, sha256 in hashed.values()})
        rows = [(*stamp(status), sha256, bytes(path)) for path, (status, sha256) in hashed.items()]
        if rows:
            with suppress(QuantledgerError), self._database.transaction(write=True) as connection:
                connection.exec_driver_sql("REPLACE INTO digests VALUES (?, ?, ?, ?)", rows)

    def last_seen(self, sha256: str) -> list[Path]:
        """Where files with this digest were. They may have changed since."""
        with self._database.transaction() as connection:
            rows = connection.exec_driver_sql(
                "SELECT path FROM digests WHERE sha256 = ?", (sha256,)
            )
            return [Path(os.fsdecode(path)) for path in rows.scalars()]

    def memo(self, name: str) -> str | None:
        with self._database.transaction() as connection:
            rows = connection.exec_driver_sql("SELECT value FROM memos WHERE name = ?", (name,))
            return rows.scalar_one_or_none()

    def keep_memo(self, name: str, value: str) -> None:
        with suppress(QuantledgerError), self._database.transaction(write=True) as connection:
            connection.exec_driver_sql("REPLACE INTO memos VALUES (?, ?)", (name, value))

    def close(self) -> None:
        self._database.close()
