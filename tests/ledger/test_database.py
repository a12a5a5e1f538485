"""SQLite's locks, journal and result codes, as several processes meet them."""

import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from quantledger.errors import BadInput, StageFailed
from quantledger.ledger import database
from quantledger.ledger.database import Database
from quantledger.ledger.store import REVISIONS, Ledger

OPEN_ON_CUE = """
import pathlib, sys
import quantledger.ledger.migrations
from quantledger.ledger.store import Ledger
print(flush=True)
sys.stdin.read()
assert Ledger(pathlib.Path(sys.argv[1])).head() is None
"""
INSERT = "INSERT INTO notes VALUES (?)"


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    with closing(Database(tmp_path / "notes.sqlite")) as opened:
        opened.rows("CREATE TABLE notes (text)")
        opened.write_rows(INSERT, [["first"]])
        yield opened


def count(opened):
    return len(opened.rows("SELECT * FROM notes"))


def open_read_only(monkeypatch):
    """As SQLite does by itself with a file that it may not write."""
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, **more: connect(f"file:{path}?mode=ro", uri=True, **more)
    )


def test_processes_that_create_one_ledger_at_once_migrate_it_once(tmp_path):
    path = tmp_path / "ledger.sqlite"
    argv = [sys.executable, "-c", OPEN_ON_CUE, path]
    racers = [subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in "abc"]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    versions = Database(path).rows("SELECT version_num FROM alembic_version")
    assert [version for (version,) in versions] == [REVISIONS[-1]]


def test_a_long_read_holds_up_no_writer_and_sees_one_state(notes):
    with notes.snapshot() as connection, closing(Database(notes.path)) as other:
        reading = connection.exec_driver_sql("SELECT * FROM notes, notes AS again")
        other.write_rows(INSERT, [["second"]])
        assert reading.all() == [("first", "first")]
    assert count(notes) == 2


def test_a_commit_that_a_reader_blocks_fails_whole_and_can_be_repeated(notes):
    with closing(sqlite3.connect(notes.path, isolation_level=None)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM notes")
        with pytest.raises(StageFailed, match="Another program holds"), notes.writing() as writer:
            writer.exec_driver_sql(INSERT, ("lost",))
    with notes.writing() as writer:
        writer.exec_driver_sql(INSERT, ("second",))
    assert count(notes) == 2


def test_a_snapshot_of_a_locked_file_gives_up(notes):
    with closing(sqlite3.connect(notes.path, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StageFailed, match="database is locked"), notes.snapshot():
            pass


def test_a_transaction_syncs_its_commit(notes):
    with notes.writing() as writer:
        settings = [
            writer.exec_driver_sql(f"PRAGMA {n}").scalar() for n in ("synchronous", "fullfsync")
        ]
    assert settings == [3, 1]


def test_a_write_that_the_system_refuses_is_a_failure_and_not_bad_input(notes):
    """Like a quota, this limit reaches SQLite as an extended I/O error, and not as a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StageFailed, match="disk I/O error"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
        try:
            notes.write_rows(INSERT, [["x" * (1 << 17)]])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert count(notes) == 1


def test_a_cut_write_is_undone_or_else_explained(notes, tmp_path, monkeypatch):
    with notes.writing() as writer:
        writer.exec_driver_sql("PRAGMA cache_size = 1")
        writer.exec_driver_sql(INSERT, [("x" * 4000,)] * 50)
        for suffix in ("", "-journal"):
            shutil.copy(f"{notes.path}{suffix}", tmp_path / f"cut.sqlite{suffix}")
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="cut short"):
        open_read_only(patch)
        count(Database(tmp_path / "cut.sqlite"))
    assert count(Database(tmp_path / "cut.sqlite")) == 1


def test_a_newer_ledger_is_named_as_such_where_it_cannot_be_written(tmp_path, monkeypatch):
    path = tmp_path / "ledger.sqlite"
    Ledger(path).database.rows("UPDATE alembic_version SET version_num = '9999'")
    open_read_only(monkeypatch)
    with pytest.raises(BadInput, match="newer quantledger"):
        Ledger(path)
