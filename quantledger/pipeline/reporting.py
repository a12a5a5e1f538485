"""Writes a receipt's report to a file, or checks that the file still says the same."""

import difflib
from itertools import islice
from pathlib import Path

from quantledger.errors import BadInput, Refused
from quantledger.pipeline.receipts import write_generated
from quantledger.reports import markdown
from quantledger.schemas.receipt import Receipt

_DIFF_LINES = 40


def write_report(receipt: Receipt, path: Path) -> None:
    write_generated(path, _render(receipt, path), is_report)


def check_report(receipt: Receipt, path: Path) -> None:
    expected, found = _render(receipt, path), path.read_bytes()
    if found != expected:
        lines = [text.decode(errors="replace").split("\n") for text in (found, expected)]
        diff = difflib.unified_diff(
            lines[0], lines[1], str(path), "from the receipt", lineterm="", n=0
        )
        raise Refused(
            "\n".join([f"{path} is not the report of that receipt.", *islice(diff, _DIFF_LINES)])
        )


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return markdown.MARK.encode() in file.read(256)


def _render(receipt: Receipt, path: Path) -> bytes:
    if path.suffix.lower() != ".md":
        raise BadInput(f"{path}: the report's format follows its suffix, which must be .md.")
    return markdown.render(receipt).encode()
