"""What the repository publishes agrees with the code."""

from pathlib import Path

from quantledger.pipeline.starter import write_demo_plan
from quantledger.schemas.publish import schema_files

ROOT = Path(__file__).parent.parent


def test_the_json_schemas_have_not_drifted():
    published = {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()}
    assert published == schema_files(), "run `make schemas`"


def test_the_published_receipt_is_of_todays_demo(tmp_path):
    write_demo_plan(tmp_path / "audit.toml")
    assert (tmp_path / "audit.toml").read_text() == (ROOT / "receipts/demo.toml").read_text()
