"""The ledger's tables, as the newest migration leaves them."""

from sqlalchemy import Boolean, Column, ForeignKey, Index, Integer, MetaData, Table, Text

metadata = MetaData()

# `body` is the record. The other columns and the second table only help to find it.
records = Table(
    "records",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("hash", Text, nullable=False, unique=True),
    Column("origin", Text),
    Column("number", Integer, nullable=False),
    Column("attempt", Text, nullable=False, index=True),
    Column("stage", Text, nullable=False),
    Column("recipe", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("body", Text, nullable=False),
    Index("ix_records_chain", "origin", "number"),
    Index("ix_records_stage", "stage", "outcome"),
    Index("ix_records_recipe", "recipe", "outcome"),
    sqlite_autoincrement=True,
)

mentions = Table(
    "mentions",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("produced", Boolean, primary_key=True),
    Column("record", Integer, ForeignKey("records.id"), primary_key=True),
    sqlite_with_rowid=False,
)
