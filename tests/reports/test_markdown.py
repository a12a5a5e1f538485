import json

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from quantledger.reports import ci, markdown
from quantledger.reports.text import Table, printable
from quantledger.schemas.gates import Check

RECEIPT = "out/audit.receipt.json"
MARKUP = st.text("ab1 _*`[]()<>|&\\#!~:/\n\r\x1b\u202e", min_size=1, max_size=20)


@given(MARKUP)
def test_any_text_stays_text_in_a_table(text):
    source = markdown.table(Table(["h"], [[f"x{text}x"]]))
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    _, cell = [token for token in tokens if token.type == "inline"]
    assert {child.type for child in cell.children} == {"text"}
    assert "".join(child.content for child in cell.children) == printable(f"x{text}x")


@given(MARKUP)
def test_any_text_stays_within_one_annotation(text):
    (line,) = ci.annotations({text: [Check(name=text, outcome="failed", details=[text])]})
    assert len(line.splitlines()) == 1
    assert ":" not in line.removeprefix("::error title=").partition("::")[0]


def test_the_report_regenerates_byte_for_byte_and_drift_fails(done):
    done("report", RECEIPT, "-o", "again.md")
    assert done.read("again.md") == done.read("out/audit.report.md")
    done("report", RECEIPT, "-o", "again.md", "--check")
    done.edit("again.md", "count.words is 3", "count.words is 1")
    assert (
        "-| short | passed | count.words is 1"
        in done("report", RECEIPT, "-o", "again.md", "--check", status=1).err
    )
    assert "count.words is 1" in done.read("again.md")


def test_a_stale_figure_is_not_reported(done):
    done.write("data/words.txt", "other\n")
    done("receipt", "-o", "r.json", status=1)
    done("report", "r.json", "-o", "r.md")
    assert "# Audit failed" in done.read("r.md")
    assert "| count.words |" not in done.read("r.md")


def test_control_characters_from_a_plan_do_not_reach_the_terminal(done):
    done.edit(
        "audit.toml", "max = 10", "max = 1\noverride = " + json.dumps("a\x1b[2Jb\n::error::c")
    )
    assert "a\\x1b[2Jb\\n::error::c" in done("run").out
