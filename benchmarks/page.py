"""Writes docs/performance.md from the receipts. With --check, fails if it has drifted."""

import argparse
import operator
import sys
from pathlib import Path

import jinja2

from quantledger.errors import QuantledgerError
from quantledger.gates.audit import Audit
from quantledger.pipeline.reporting import check_text
from quantledger.pipeline.verify import sound_receipt

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/performance.md"
_BOUNDS = {"at most": operator.le, "at least": operator.ge}


class Targets:
    """Words each target for its row, and keeps those that are missed."""

    def __init__(self) -> None:
        self.count = 0
        self.missed: list[str] = []

    def __call__(self, what: str, value: float, bound: str, limit: float, unit: str = "") -> str:
        self.count += 1
        target = f"{bound} {limit:g}{unit}"
        if _BOUNDS[bound](value, limit):
            return target
        self.missed.append(f"{what}: {value:.3g}{unit}, where the target is {target}")
        return f"{target}: **missed**"


def records(receipt: Path) -> dict:
    audit = Audit.of_receipt(sound_receipt(receipt).predicate)
    return {name: audit.fresh_record(name) for name in audit.steps}


def render(bench: dict, demo: dict) -> tuple[str, list[str]]:
    """The page, and the targets that are missed."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["as"] = format
    targets = Targets()
    page = templates.get_template("performance.md.jinja")
    return page.render(bench=bench, demo=demo, target=targets), targets.missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    text, missed = render(
        *(records(ROOT / f"receipts/{name}.receipt.json") for name in ("bench", "demo"))
    )
    if check:
        check_text(text, PAGE)
    else:
        PAGE.write_text(text, encoding="utf-8")
        print(f"Wrote {PAGE}.", *missed, sep="\n  Missed: ")


if __name__ == "__main__":
    try:
        main()
    except QuantledgerError as error:
        sys.exit(str(error))
