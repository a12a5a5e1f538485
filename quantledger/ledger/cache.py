"""What this machine has already worked out. It holds local paths, and is safe to delete."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from sqlite3 import Row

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
        if len(database.rows("SELECT 1 FROM sqlite_master WHERE sql IS NOT NULL")) < len(_TABLES):
            for statement in _TABLES:
                database.rows(statement)
        return database

    def _rows(self, query: str, *parameters: object) -> list[Row]:
        with suppress(QuantledgerError):
            return self._database.rows(query, *parameters)
        return []

    def digest(self, status: os.stat_result) -> str | None:
        if (file := stamp(status)) not in self._known:
            query = "SELECT sha256 FROM digests WHERE inode = ? AND stamp = ?"
            self._known.update((file, row[0]) for row in self._rows(query, *file))
        return self._known.get(file)

    def keep_digests(self, hashed: Mapping[Path, tuple[os.stat_result, str]]) -> None:
        self._known.update({stamp(status): sha256 for status, sha256 in hashed.values()})
        rows = [
            (*stamp(status), sha256, bytes(path.absolute()))
            for path, (status, sha256) in hashed.items()
        ]
        with suppress(QuantledgerError):
            self._database.write_rows("REPLACE INTO digests VALUES (?, ?, ?, ?)", rows)

    def last_seen(self, sha256: str) -> list[Path]:
        """Where files with this digest were. They may have changed since."""
        rows = self._rows("SELECT path FROM digests WHERE sha256 = ?", sha256)
        return [Path(os.fsdecode(path)) for (path,) in rows]

    def memo(self, name: str) -> str | None:
        rows = self._rows("SELECT value FROM memos WHERE name = ?", name)
        return next((value for (value,) in rows), None)

    def keep_memo(self, name: str, value: str) -> None:
        with suppress(QuantledgerError):
            self._database.write_rows("REPLACE INTO memos VALUES (?, ?)", [(name, value)])

    def close(self) -> None:
        self._database.close()
