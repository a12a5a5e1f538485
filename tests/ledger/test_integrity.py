import hashlib
import json
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from quantledger.ledger import tables
from quantledger.ledger.store import REVISIONS, Ledger
from tests.cli_runner import Project

RECEIPT = "out/audit.receipt.json"


def connect(project):
    return closing(sqlite3.connect(project / ".quantledger/ledger.sqlite", isolation_level=None))


def tamper(project, script):
    with connect(project) as database:
        database.create_function(
            "sha256", 1, lambda text: hashlib.sha256(text.encode()).hexdigest()
        )
        for (name,) in database.execute(
            "SELECT name FROM sqlite_master WHERE type = 'trigger'"
        ).fetchall():
            database.execute(f"DROP TRIGGER {name}")
        database.executescript(script)


@pytest.fixture
def four(done):
    done("exec", "--", "true")
    done("exec", "--", "true")
    done("ledger", "check", RECEIPT)
    return done


@pytest.mark.parametrize("statement", ["UPDATE records SET stage = 'x'", "DELETE FROM records"])
def test_the_tables_are_append_only(done, statement):
    with connect(done) as database, pytest.raises(sqlite3.IntegrityError, match="append-only"):
        database.execute(statement)


EDIT = """UPDATE records SET body = replace(body, '"words":3', '"words":1') WHERE number = 2;"""
TAMPERING = {
    "edited": (EDIT, "Record 2 was edited"),
    "edited and hashed again": (
        EDIT + "UPDATE records SET hash = sha256(body)",
        "Record 3 does not follow",
    ),
    "index edited": (
        "UPDATE records SET outcome = 'failed' WHERE number = 1",
        "Record 1 was edited",
    ),
    "not text": ("UPDATE records SET body = x'ff', number = 'x' WHERE number = 1", "was edited"),
    "removed": ("DELETE FROM records WHERE number = 3", "Record 4 stands where 3 belongs"),
    "first removed": ("DELETE FROM records WHERE number = 1", "Record 2 stands where 1 belongs"),
    "last removed": ("DELETE FROM records WHERE number = 4", "no longer holds"),
    "reordered": (
        "UPDATE records SET id = 9 WHERE id = 3; UPDATE records SET id = 3 WHERE id = 4;"
        "UPDATE records SET id = 4 WHERE id = 9",
        "reordered",
    ),
    "inserted": (
        "INSERT INTO records SELECT 9, sha256(body || ' '), origin, number, attempt, stage, recipe,"
        " outcome, body || ' ' FROM records WHERE number = 3",
        "inserted",
    ),
    "passed off as imported": (
        "UPDATE records SET origin = 'x' WHERE number = 4",
        "no import accounts",
    ),
    "digest index edited": ("UPDATE mentions SET produced = 1 WHERE record = 1", "digest index"),
}


@pytest.mark.parametrize("how", TAMPERING)
def test_check_finds_tampering(four, how):
    script, message = TAMPERING[how]
    tamper(four, script)
    assert message in four("ledger", "check", status=1).out


def test_replace_gets_past_the_triggers_but_not_the_chain(four):
    with connect(four) as database:
        database.execute(
            "REPLACE INTO records SELECT id, hash, origin, number, attempt, stage, recipe, outcome,"
            """ replace(body, '"words":3', '"words":1') FROM records WHERE number = 2"""
        )
    four("ledger", "check", status=1)


@pytest.mark.parametrize("how", ["edited", "edited and hashed again"])
def test_no_gate_passes_on_an_altered_record(four, how):
    tamper(four, TAMPERING[how][0])
    assert "was altered" in four("gate", status=1).err


def test_only_a_receipt_shows_a_tail_that_was_cut_with_care(done):
    tamper(
        done,
        "DELETE FROM records WHERE id = 2; DELETE FROM mentions WHERE record = 2;"
        " UPDATE sqlite_sequence SET seq = 1",
    )
    done("ledger", "check")
    assert "tail was cut" in done("ledger", "check", RECEIPT, status=1).out
    done("exec", "--", "true")
    assert "history was rewritten" in done("ledger", "check", RECEIPT, status=1).out


def test_the_migrations_give_the_tables_that_the_code_expects(tmp_path):
    with Ledger(tmp_path / "ledger.sqlite").database.snapshot() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISIONS[-1]
        assert compare_metadata(context, tables.metadata) == []


def test_no_wal_so_that_network_file_systems_are_safe(done):
    for name in ("ledger.sqlite", "cache.sqlite"):
        with closing(sqlite3.connect(done / ".quantledger" / name)) as database:
            assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_newer_or_ruined_ledger_is_refused_and_a_ruined_cache_is_not(done):
    done.write(".quantledger/cache.sqlite", "rubbish" * 100)
    done("gate")
    tamper(done, "UPDATE alembic_version SET version_num = '9999'")
    assert "newer quantledger" in done("run", status=2).err
    done.write(".quantledger/ledger.sqlite", "rubbish" * 100)
    assert "ledger.sqlite cannot be read" in done("run", status=2).err


@pytest.fixture
def other(done, tmp_path):
    """Another machine, with the same files and a chain of its own."""
    done("ledger", "export", "-o", tmp_path / "laptop.jsonl")
    other = Project(tmp_path / "other").two_stages()
    for name in ("out/upper.txt", "out/count.txt"):
        other.write(name, done.read(name))
    other("exec", "--", "true")
    return other


def test_imported_records_are_evidence_and_show_their_origin(done, other):
    other("gate", status=1)
    assert other("ledger", "import", "../laptop.jsonl", "--json").json["imported"] == 2
    assert 'imported from the ledger "laptop"' in other("run").out
    assert other.runs() == []
    imported = [record for record in other.records() if record["origin"] == "laptop"]
    assert [record["hash"] for record in imported] == [record["hash"] for record in done.records()]
    other("ledger", "check", RECEIPT, done / RECEIPT)
    other("verify", RECEIPT)


def test_import_is_idempotent_in_both_directions(done, other):
    other("ledger", "import", "../laptop.jsonl")
    before = other.records()
    assert other("ledger", "import", "../laptop.jsonl", "--json").json["imported"] == 0
    assert other.records() == before
    other("ledger", "export", "-o", "../back.jsonl")
    assert done("ledger", "import", "../back.jsonl", "--json").json["imported"] == 2
    done("ledger", "export", "-o", "../laptop.jsonl")
    assert other("ledger", "import", "../laptop.jsonl", "--json").json["imported"] == 1
    done("ledger", "check")
    other("ledger", "check")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("DELETE FROM records WHERE origin = 'laptop' AND number = 1", "was removed"),
        ("DELETE FROM records WHERE origin = 'laptop' AND number = 2", "was removed"),
        ("UPDATE records SET origin = 'trusted' WHERE origin = 'laptop'", "origin"),
    ],
)
def test_imported_chains_are_checked_too(other, script, message):
    other("ledger", "import", "../laptop.jsonl")
    tamper(other, script)
    assert message in other("ledger", "check", status=1).out


def test_a_damaged_export_imports_nothing(other):
    first, second = other.read("../laptop.jsonl").splitlines()
    edited = json.dumps(json.loads(second) | {"metrics": {"words": 1}})
    for lines, message in (
        ([first, edited], "line 2: the record was edited"),
        ([second], "is missing"),
    ):
        other.write("bad.jsonl", "\n".join(lines))
        assert message in other("ledger", "import", "bad.jsonl", status=1).err
    assert len(other.records()) == 1
