"""Expands a stage that ranges over lists into one ordinary stage for each cell.

A list of names that holds such a stage gets all of its cells. A single name makes the stage that
gives it range over the same cells.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, get_origin

from quantledger.errors import BadInput
from quantledger.ledger.redact import Redactor
from quantledger.pipeline.order import ordered
from quantledger.schemas.base import as_list
from quantledger.schemas.plan import PlanFile, StageTable
from quantledger.stages.base import Stage
from quantledger.stages.registry import find_kind

MAX_CELLS = 1000

Cell = dict[tuple[str, str], str]
"""The label of its value on each axis. An axis goes by the stage that declares it, and its key."""


def expand_matrices(written: PlanFile) -> tuple[PlanFile, dict[str, list[str]]]:
    """Also returns the names of each stage's cells."""
    if not any(table.matrix for table in written.stages.values()):
        return written, {}
    kinds = {name: find_kind(table.kind) for name, table in written.stages.items()}
    needs = {
        name: [source for _, source in _names(table, kinds[name]) if source in written.stages]
        for name, table in written.stages.items()
    }
    cells: dict[str, dict[str, Cell]] = {}
    stages: dict[str, Any] = {}
    for name in ordered(needs):
        found = list(_cells(name, written.stages[name], kinds[name], cells))
        for cell, table in found:
            cell_name = "-".join([name, *cell.values()])
            if cell_name in stages or (cell and cell_name in written.stages):
                raise BadInput(f'stages.{name}: two stages would be called "{cell_name}".')
            stages[cell_name] = table
            if cell:
                cells.setdefault(name, {})[cell_name] = cell
    members = {name: list(each) for name, each in cells.items()}
    release = written.release and _spread(written.release, members)
    expanded = {name: StageTable.model_validate(table) for name, table in stages.items()}
    return written.model_copy(update={"stages": expanded, "release": release}), members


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


def _cells(
    name: str, table: StageTable, kind: type[Stage], known: Mapping[str, Mapping[str, Cell]]
) -> Iterator[tuple[Cell, dict[str, Any]]]:
    followed = list(
        dict.fromkeys(
            source
            for key, source in _names(table, kind)
            if source in known and not _takes_a_list(kind, key)
        )
    )
    axes = [list(known[source].items()) for source in followed]
    if prod(map(len, axes)) * prod(map(len, table.matrix.values())) > MAX_CELLS:
        raise BadInput(f"stages.{name} would have more than {MAX_CELLS} cells.")
    members = {source: list(each) for source, each in known.items()}
    for picks in product(*axes):
        inherited = {axis: label for _, cell in picks for axis, label in cell.items()}
        if any(inherited[axis] != label for _, cell in picks for axis, label in cell.items()):
            continue  # two of its sources are different cells of one matrix
        renamed = {
            source: cell_name for source, (cell_name, _) in zip(followed, picks, strict=True)
        }
        for values in product(*table.matrix.values()):
            own = dict(zip(table.matrix, values, strict=True))
            cell = inherited | {
                (name, key): _label(_public(value, key)) for key, value in own.items()
            }
            labels = {key: label for (_, key), label in cell.items()}
            texts = labels | {key: value for key, value in own.items() if isinstance(value, str)}
            written = table.model_dump(exclude={"matrix"}, exclude_defaults=True)
            filled = _substitute(written, texts)
            for key, value in own.items():
                if key.partition(".")[0] in kind.model_fields:
                    _set(filled, key, value)
                elif f"{{{key}}}" not in repr(written):
                    raise BadInput(
                        f'stages.{name}.matrix: "{key}" is no key of {kind.kind},'
                        f' and no "{{{key}}}" uses it.'
                    )
            for key in filled.keys() & kind.relations().keys():
                filled[key] = _point(filled[key], _takes_a_list(kind, key), renamed, members)
            yield cell, filled | {"requires": _spread(table.requires, members)}


def _public(value: Any, key: str) -> Any:
    """A cell's name is public, and must not spell out what its config hides."""
    return Redactor(Path("/")).value(value, key)


def _label(value: object) -> str:
    if isinstance(value, dict | list):
        return "+".join(map(_label, value.values() if isinstance(value, dict) else value)) or "none"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub(r"[^\w.+-]+", "_", text)


def _substitute(value: Any, texts: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_substitute(key, texts): _substitute(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, texts) for item in value]
    if isinstance(value, str):
        return re.sub(r"\{([\w.-]+)\}", lambda found: texts.get(found[1], found[0]), value)
    return value


def _set(table: dict[str, Any], key: str, value: object) -> None:
    first, _, rest = key.partition(".")
    if not rest:
        table[first] = value
    elif isinstance(table.setdefault(first, {}), dict):
        _set(table[first], rest, value)
    else:
        raise BadInput(f'The matrix key "{key}" needs "{first}" to be a table.')


def _point(
    value: Any, many: bool, renamed: Mapping[str, str], members: Mapping[str, list[str]]
) -> Any:
    if many and isinstance(listed := as_list(value), list):
        return _spread([renamed.get(str(name), name) for name in listed], members)
    if isinstance(value, dict):
        return {key: renamed.get(str(name), name) for key, name in value.items()}
    return renamed.get(str(value), value)


def _spread(names: list[str], members: Mapping[str, list[str]]) -> list[str]:
    return [cell for name in names for cell in members.get(str(name), [name])]
