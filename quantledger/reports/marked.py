"""Fills the marked parts of a user's text from a receipt, and leaves every other byte alone."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from markdown_it import MarkdownIt

from quantledger.errors import BadInput, Refused
from quantledger.gates.audit import Audit
from quantledger.reports import card, markdown, overview
from quantledger.reports.readings import Reading, costs, default_form, readings
from quantledger.reports.text import duration, size
from quantledger.schemas.explain import suggest
from quantledger.schemas.receipt import AuditPredicate

_START = re.compile(
    r"""
    <!--\s*(?:/\s*)?(?i:quantledger)
    | ^\#[ ](?P<yaml>quantledger(?::\S+)?[ ]model-index|/quantledger)(?=[ \t\r]*$)
    """,
    re.MULTILINE | re.VERBOSE,
)
_COMMENT = re.compile(r"<!--\s*(/?quantledger(?=[\s:]|-->)(?:(?!<!--).){0,400}?)-->", re.DOTALL)
_STAMP = re.compile("\ue000([0-9]+)\ue001")
_OPENING = re.compile(r"quantledger(?::(\S*))?\s*(.*)")
_FORMAT = re.compile(r",?(\.[0-9])?[efg%]|,")
_UNITS: dict[str, Callable[[float], str]] = {"size": size, "duration": duration}


@dataclass(frozen=True)
class Slot:
    """The text between a pair of markers."""

    tag: str
    request: str
    start: int
    end: int
    line: int


def _in_code(text: str) -> set[str]:
    """The offsets of markers in code. The parser gives none, so each is stamped with its own."""
    stamped = _START.sub(lambda start: f"{start[0]}\ue000{start.start()}\ue001", text)
    blocks = MarkdownIt().enable("table").parse(stamped.removeprefix("\ufeff"))
    return {
        offset
        for block in blocks
        for token in block.children or [block]
        if token.type in ("fence", "code_block", "code_inline")
        for offset in _STAMP.findall(token.content)
    }


def slots(text: str, where: str) -> Iterator[Slot]:
    """Markers in code are examples, and are passed over."""
    examples, line, counted = _in_code(text), 1, 0
    opened: tuple[re.Match[str], int, int] | None = None
    for start in _START.finditer(text):
        if str(start.start()) in examples:
            continue
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        token = start if start["yaml"] else _COMMENT.match(text, start.start())
        if token is None:
            raise BadInput(
                f"{where}, line {line}: this marker is neither <!-- quantledger NAME --> nor"
                " <!-- /quantledger -->. If it is an example, put it in code."
            )
        words = " ".join(token[1].split())
        opening = _OPENING.fullmatch(words)
        if opening and opened:
            break
        if opening:
            opened = opening, token.end(), line
        elif opened:
            yield Slot(opened[0][1] or "", opened[0][2], opened[1], token.start(), opened[2])
            opened = None
        else:
            raise BadInput(f"{where}, line {line}: this marker closes nothing.")
    if opened:
        raise BadInput(f"{where}, line {opened[2]}: no <!-- /quantledger --> closes this marker.")


def fill(text: str, predicate: AuditPredicate, where: str, tag: str = "") -> str:
    found = [slot for slot in slots(text, where) if slot.tag == tag]
    if not found:
        word = f"quantledger:{tag}" if tag else "quantledger"
        raise BadInput(
            f"{where} has no marked text. Put <!-- {word} card --> and <!-- /quantledger -->"
            " where the figures belong."
        )
    contents = _Contents(predicate)

    def content(slot: Slot) -> str:
        try:
            return contents.answer(slot.request, _ending(text, slot))
        except (BadInput, Refused) as error:
            raise type(error)(f"{where}, line {slot.line}: {error}") from None

    return _replace(text, found, content)


def emptied(text: str) -> str:
    return _replace(text, list(slots(text, "")), lambda _: "\n")


def _replace(text: str, found: list[Slot], content: Callable[[Slot], str]) -> str:
    pieces, position = [], 0
    for slot in found:
        pieces += [text[position : slot.start], content(slot)]
        position = slot.end
    return "".join(pieces) + text[position:]


def _ending(text: str, slot: Slot) -> str:
    """That of the marker's own line, or of the line before if it has none."""
    end = text.find("\n", slot.start)
    end = end if end >= 0 else text.rfind("\n")
    return "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"


class _Contents:
    def __init__(self, predicate: AuditPredicate) -> None:
        self._audit = audit = Audit.of_receipt(predicate)
        self._index = card.model_index(predicate)
        self._regions = markdown.parts(predicate) | {"card": card.section(predicate)}
        self._words = {"verdict": overview.outcome(predicate.verdicts), "receipt": predicate.digest}
        sizes = []
        for name, artifact in audit.artifacts.items():
            self._words[f"{name}.file.sha256"] = artifact.sha256
            sizes.append(Reading(name, "file.bytes", artifact.size))
        self._readings: dict[str, list[Reading]] = {}
        for reading in [*readings(audit), *costs(audit), *sizes]:
            self._readings.setdefault(reading.name, []).append(reading)

    def answer(self, request: str, ending: str) -> str:
        if request == "model-index":
            return f"\n{self._index}\n".replace("\n", ending) if self._index else ending
        if request in self._regions:
            body = self._regions[request]
            return f"\n\n{body}\n\n".replace("\n", ending) if body else ending
        return markdown.escape(self._words.get(request) or self._figure(request))

    def _figure(self, request: str) -> str:
        asked = request.removesuffix(" with interval")
        name, _, form = (asked, "", "") if asked in self._readings else asked.rpartition(" as ")
        reading = self._reading(name or asked)
        if form and form not in _UNITS and not _FORMAT.fullmatch(form):
            raise BadInput(f'"{form}" is not a format such as .3f, .0%, size or duration.')
        shown = "void"
        if reading.value is not None:
            spec = form or default_form(reading.value)
            show = _UNITS.get(form) or (lambda value: format(value, spec))
            shown = show(reading.value)
            if asked != request:
                if reading.interval is None:
                    raise Refused(f"{reading.name} has no interval.")
                shown += f" [{show(reading.interval.low)}, {show(reading.interval.high)}]"
        return shown + (f" ({'; '.join(reading.labels)})" if reading.labels else "")

    def _reading(self, name: str) -> Reading:
        match self._readings.get(name, []):
            case [reading]:
                return reading
            case []:
                for stage, causes in self._audit.causes.items():
                    if causes and (name.startswith(f"{stage}.") or name.endswith(f" {stage}")):
                        raise Refused(f'"{stage}" is stale in this receipt: {causes[0].message}.')
                hint = suggest(name, [*self._readings, *self._regions, *self._words])
                raise BadInput(f'the receipt has no figure or region "{name}".{hint}')
        raise BadInput(f'"{name}" names two figures. Rename a stage, model or domain with a dot.')
