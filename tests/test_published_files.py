"""What the repository publishes agrees with the code."""

import re
import tomllib
from pathlib import Path

import pytest
import typer

from quantledger.cli.main import app
from quantledger.pipeline.resolve import resolve
from quantledger.pipeline.starter import write_demo_plan
from quantledger.schemas.publish import schema_files

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WHOLE_PLANS = [
    block
    for page in ("plans.md", "gates.md", "experiments.md")
    for block in re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    if "[inputs]" in block
]


def test_the_json_schemas_have_not_drifted():
    published = {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()}
    assert published == schema_files(), "run `make schemas`"


def test_the_published_receipt_is_of_todays_demo(tmp_path):
    write_demo_plan(tmp_path / "audit.toml")
    assert (tmp_path / "audit.toml").read_text() == (ROOT / "receipts/demo.toml").read_text()


def test_every_command_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if not re.search(rf"(`|quantledger ){name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("text", WHOLE_PLANS, ids=range(len(WHOLE_PLANS)))
def test_the_plans_in_the_docs_resolve(text, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/wiki.txt").touch()
    assert resolve(tomllib.loads(text), tmp_path).protocol.steps
