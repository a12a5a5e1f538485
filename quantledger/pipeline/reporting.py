"""Writes reports to files and into marked text, or checks that a file still says the same.

`run` imports this, so each format's module is imported only when it is asked for.
"""

import difflib
from itertools import islice
from pathlib import Path

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.pipeline.generated import write_generated
from quantledger.reports import markdown
from quantledger.schemas.explain import suggest
from quantledger.schemas.receipt import Receipt

FORMATS = ("md", "html", "json", "csv", "card")
_DIFF_LINES = 40
_LARGEST_TEXT = 16 << 20


def format_of(path: Path | None, asked: str | None = None) -> str:
    if asked is not None:
        form = {"markdown": "md"}.get(asked.lower(), asked.lower())
        if form not in FORMATS:
            raise BadInput(f'There is no report format "{asked}".{suggest(form, FORMATS)}')
        return form
    form = path.suffix.lower()[1:] if path else "md"
    if form not in FORMATS:
        raise BadInput(
            f"{path}: a report's format follows its suffix, which must be .md, .html, .json or"
            " .csv. Or give --format."
        )
    return form


def render(receipt: Receipt, form: str = "md") -> str:
    if form == "md":
        return markdown.render(receipt.predicate)
    if form == "html":
        from quantledger.reports.html import page

        return page.render(receipt.predicate)
    if form == "card":
        from quantledger.reports import card, marked

        return marked.fill(card.BLANK, receipt.predicate, "The card")
    from quantledger.reports import exports

    return (exports.render_json if form == "json" else exports.render_csv)(receipt.predicate)


def render_changes(before: Receipt, after: Receipt, form: str = "md") -> str:
    from quantledger.reports import changes, changes_report

    found = changes.compare(before.predicate, after.predicate)
    if form == "card":
        raise BadInput("A model card is about one receipt, and two were given.")
    if form == "html":
        from quantledger.reports.html import page

        return page.render_changes(found)
    writers = {"json": changes_report.render_json, "csv": changes_report.render_csv}
    return writers.get(form, changes_report.render_markdown)(found)


def write_report(receipt: Receipt, path: Path) -> None:
    form = format_of(path)
    write_text(render(receipt, form), path, form)


def write_text(report: str, path: Path, form: str) -> None:
    write_generated(path, report.encode(), lambda found: is_report(found, form))


def is_report(path: Path, form: str = "md") -> bool:
    if form == "card":
        return _is_bare_card(path)
    with path.open("rb") as file:
        start = file.read(256).decode(errors="replace").replace("\r\n", "\n")
    if form in ("md", "html"):
        return start.startswith(markdown.MARK) and ("<!doctype" in start) == (form == "html")
    from quantledger.reports import exports

    return start.startswith(exports.JSON_MARK if form == "json" else exports.CSV_MARK)


def _is_bare_card(path: Path) -> bool:
    """One to which its owner added nothing."""
    from quantledger.reports import card, marked

    try:
        return marked.emptied(_read(path)).replace("\r\n", "\n") == card.BLANK
    except BadInput:
        return False


def filled(receipt: Receipt, path: Path, tag: str = "") -> str:
    """The file's text, with its marked parts as the receipt has them."""
    from quantledger.reports import marked

    return marked.fill(_read(path), receipt.predicate, str(path), tag)


def update(text: str, path: Path) -> bool:
    """Return whether the file changed. A link stays a link, and the file keeps its mode."""
    if text == _read(path):
        return False
    target = path.resolve()
    with files.replacing(target) as partial:
        files.write(partial, text.encode(errors="surrogateescape"))
        partial.chmod(target.stat().st_mode)
    return True


def check_text(expected: str, path: Path) -> None:
    found = _read(path, max(_LARGEST_TEXT, 4 * len(expected)))
    if found == expected:
        return
    complaint = f"{path} is not what that receipt gives."
    if found.replace("\r\n", "\n") == expected.replace("\r\n", "\n"):
        raise Refused(f"{complaint} Only its line endings differ: mark it -text in .gitattributes.")
    old, new = (text.replace("\r\n", "\n").split("\n") for text in (found, expected))
    diff = difflib.unified_diff(old, new, str(path), "from the receipt", lineterm="", n=0)
    raise Refused("\n".join([complaint, *islice(diff, _DIFF_LINES)]))


def _read(path: Path, limit: int = _LARGEST_TEXT) -> str:
    """Bytes that are not UTF-8 survive the way back."""
    return files.read_whole(path, limit, "a report or a README").decode(errors="surrogateescape")
