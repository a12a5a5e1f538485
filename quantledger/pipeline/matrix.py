"""Expands a stage that ranges over lists into one ordinary stage for each cell.

A list of names that holds such a stage gets all of its cells. A single name makes the stage that
gives it range over the same cells.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import Any, get_origin

from quantledger.errors import BadInput
from quantledger.ledger.redact import Redactor
from quantledger.pipeline.order import ordered
from quantledger.schemas.base import as_list
from quantledger.schemas.explain import validated
from quantledger.schemas.plan import PlanFile, StageTable
from quantledger.stages.base import Stage
from quantledger.stages.registry import find_kind

MAX_CELLS = 1000
MAX_STAGES = 20_000
MAX_EXPANDED_BYTES = 16 << 20
"""About what the plan would take if every cell were written out."""

_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")

Cell = dict[tuple[str, str], str]
"""The label of its value on each axis. An axis goes by the stage that declares it, and its key."""
Renamed = dict[str, str]
"""From each stage that a cell follows to the name of that stage's cell."""


def expand_matrices(written: PlanFile) -> tuple[PlanFile, dict[str, list[str]]]:
    """Also returns the names of each stage's cells."""
    _require_few_stages(len(written.stages))
    if not any(table.matrix for table in written.stages.values()):
        return written, {}
    kinds = {name: find_kind(table.kind) for name, table in written.stages.items()}
    needs = {
        name: [source for _, source in _names(table, kinds[name]) if source in written.stages]
        for name, table in written.stages.items()
    }
    expansion = _Expansion()
    stages: dict[str, Any] = {}
    for name in ordered(needs):
        for cell, table in list(expansion.tables(name, written.stages[name], kinds[name])):
            cell_name = "-".join([name, *cell.values()])
            if cell_name in stages or (cell and cell_name in written.stages):
                raise BadInput(f'stages.{name}: two stages would be called "{cell_name}".')
            stages[cell_name] = table
            if cell:
                expansion.cells.setdefault(name, {})[expansion.spent(cell_name)] = cell
        _require_few_stages(len(stages))
    release = written.release and expansion.spread(written.release)
    expanded = {
        name: validated(StageTable, table, f"stages.{name}") for name, table in stages.items()
    }
    members = {name: list(cells) for name, cells in expansion.cells.items()}
    return written.model_copy(update={"stages": expanded, "release": release}), members


def _require_few_stages(count: int) -> None:
    if count > MAX_STAGES:
        raise BadInput(f"It has more than the limit of {MAX_STAGES:,} stages, counting each cell.")


class _Expansion:
    """Every text that it writes goes through `spent`, so a small plan cannot grow without end."""

    def __init__(self) -> None:
        self.cells: dict[str, dict[str, Cell]] = {}
        self._size = 0

    def tables(
        self, name: str, table: StageTable, kind: type[Stage]
    ) -> Iterator[tuple[Cell, dict[str, Any]]]:
        written = table.model_dump(exclude={"matrix"}, exclude_defaults=True)
        spelled = repr(written)
        for key in table.matrix:
            if not _is_key_of(kind, key) and f"{{{key}}}" not in spelled:
                raise BadInput(
                    f'stages.{name}.matrix: "{key}" is no key of {kind.kind},'
                    f' and no "{{{key}}}" uses it.'
                )
        for inherited, renamed in self._followed(name, table, kind):
            for values in product(*table.matrix.values()):
                self.spent(spelled)
                own = dict(zip(table.matrix, values, strict=True))
                cell = inherited | {
                    (name, key): _label(_public(value, key)) for key, value in own.items()
                }
                texts = {key: label for (_, key), label in cell.items()}
                texts |= {key: value for key, value in own.items() if isinstance(value, str)}
                filled = self._substitute(written, texts)
                for key, value in own.items():
                    if _is_key_of(kind, key):
                        _set(filled, key, value)
                for key in filled.keys() & kind.relations().keys():
                    filled[key] = self._point(filled[key], _takes_a_list(kind, key), renamed)
                yield cell, filled | {"requires": self.spread(table.requires)}

    def spread(self, names: list[str]) -> list[str]:
        return [self.spent(cell) for name in names for cell in self.cells.get(str(name), [name])]

    def spent(self, text: str) -> str:
        self._size += len(str(text))
        if self._size > MAX_EXPANDED_BYTES:
            raise BadInput(
                "With every cell written out, it is larger than the limit of"
                f" {MAX_EXPANDED_BYTES >> 20} MiB."
            )
        return text

    def _followed(
        self, name: str, table: StageTable, kind: type[Stage]
    ) -> list[tuple[Cell, Renamed]]:
        """Each way to pick a cell of every stage that it follows. The picks agree on each axis."""
        sources = [
            source
            for key, source in _names(table, kind)
            if source in self.cells and not _takes_a_list(kind, key)
        ]
        picks: list[tuple[Cell, Renamed]] = [({}, {})]
        for source in dict.fromkeys(sources):
            agreeing = (
                (inherited | cell, renamed | {source: cell_name})
                for inherited, renamed in picks
                for cell_name, cell in self.cells[source].items()
                if all(inherited.get(axis, label) == label for axis, label in cell.items())
            )
            picks = list(islice(agreeing, MAX_CELLS + 1))
            if len(picks) > MAX_CELLS:
                break
        if len(picks) * prod(map(len, table.matrix.values())) > MAX_CELLS:
            raise BadInput(f"stages.{name} would have more than the limit of {MAX_CELLS:,} cells.")
        return picks

    def _substitute(self, value: Any, texts: Mapping[str, str]) -> Any:
        if isinstance(value, dict):
            return {
                self._substitute(k, texts): self._substitute(v, texts) for k, v in value.items()
            }
        if isinstance(value, list):
            return [self._substitute(item, texts) for item in value]
        if isinstance(value, str):
            return _PLACEHOLDER.sub(lambda found: self.spent(texts.get(found[1], found[0])), value)
        return value

    def _point(self, value: Any, many: bool, renamed: Renamed) -> Any:
        if many and isinstance(listed := as_list(value), list):
            names: list[Any] = [renamed.get(str(name), name) for name in listed]
            return self.spread(names)
        if isinstance(value, dict):
            return {key: renamed.get(str(name), name) for key, name in value.items()}
        return renamed.get(str(value), value)


def _names(table: StageTable, kind: type[Stage]) -> Iterator[tuple[str, str]]:
    """Each key that names an artifact, with the name."""
    for key in kind.relations():
        value = as_list(table.matrix.get(key) or table.config.get(key))
        names = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        )
        yield from ((key, name) for name in names if isinstance(name, str))


def _takes_a_list(kind: type[Stage], key: str) -> bool:
    return get_origin(kind.model_fields[key].annotation) is list


def _is_key_of(kind: type[Stage], key: str) -> bool:
    return key.partition(".")[0] in kind.model_fields


def _public(value: Any, key: str) -> Any:
    """A cell's name is public, and must not spell out what its config hides."""
    return Redactor(Path("/")).value(value, key)


def _label(value: object) -> str:
    if isinstance(value, dict | list):
        return "+".join(map(_label, value.values() if isinstance(value, dict) else value)) or "none"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub(r"[^\w.+-]+", "_", text)


def _set(table: dict[str, Any], key: str, value: object) -> None:
    first, _, rest = key.partition(".")
    if not rest:
        table[first] = value
    elif isinstance(table.setdefault(first, {}), dict):
        _set(table[first], rest, value)
    else:
        raise BadInput(f'The matrix key "{key}" needs "{first}" to be a table.')
