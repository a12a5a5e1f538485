"""Records, and the index of the digests that they mention."""

from alembic import op
from sqlalchemy import Boolean, Column, ForeignKey, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "records",
        Column("id", Integer, primary_key=True),
        Column("hash", Text, nullable=False, unique=True),
        Column("origin", Text),
        Column("number", Integer, nullable=False),
        Column("attempt", Text, nullable=False, index=True),
        Column("stage", Text, nullable=False),
        Column("recipe", Text, nullable=False),
        Column("outcome", Text, nullable=False),
        Column("body", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_records_chain", "records", ["origin", "number"])
    op.create_index("ix_records_stage", "records", ["stage", "outcome"])
    op.create_index("ix_records_recipe", "records", ["recipe", "outcome"])
    op.create_table(
        "mentions",
        Column("sha256", Text, primary_key=True),
        Column("produced", Boolean, primary_key=True),
        Column("record", Integer, ForeignKey("records.id"), primary_key=True),
        sqlite_with_rowid=False,
    )
    # These stop accidents. Only the chain stops someone who means it.
    for table in ("records", "mentions"):
        for action in ("UPDATE", "DELETE"):
            op.execute(
                f"CREATE TRIGGER {table}_no_{action.lower()} BEFORE {action} ON {table}"
                " BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
            )
