"""Brings a ledger's tables up to date. A migration never alters a record's body.

alembic's batch mode drops triggers, so a migration that uses it must create them again.
"""

from pathlib import Path

from alembic import command
from alembic.config import Config

from quantledger.ledger.database import Database


def upgrade(database: Database) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with database.writing() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
