"""Brings in a JSON result from the user's own tools, and ties it to the files that it is about."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from quantledger.errors import BadInput, Refused
from quantledger.formats.strict_json import canonical, parse_json, read_json
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject, Model, bare_digest
from quantledger.schemas.evidence import (
    FINDINGS_KEY,
    FIT_FOR_RELEASE,
    Coverage,
    Discrepancy,
    Findings,
)
from quantledger.schemas.protocol import Link
from quantledger.stages.base import Job, Stage

Pointer = Annotated[str, StringConstraints(pattern=r"^(/([^~]|~[01])*)?$")]
Flag = Literal["synthetic", "complete", "verified", "skipped", "overridden"]

# Keys and item ids reach the public record only if they look like names and not like prompts.
_NAME = re.compile(r"[\w./:@+,-]{1,64}", re.ASCII)
_MAX_NUMBERS = 10_000
_ABSENT = object()


class Equality(Model):
    pointer: Pointer
    file: str
    """The other evidence file."""
    other: Pointer


class Evidence(Stage, serialize_by_alias=True):
    kind = kinds.EVIDENCE
    version = 1

    file: Annotated[str, Relation.DATA]
    json_schema: Annotated[str, Relation.DATA] = Field(alias="schema")
    binds: Annotated[dict[Pointer, str], Relation.SUBJECT] = Field(min_length=1)
    """The value at each pointer must be the sha256 of the named artifact."""
    equals: list[Equality] = []
    metrics: dict[str, Pointer] = {}
    """By default, every number that is not inside a list."""
    flags: dict[Flag, Pointer | bool] = {}
    items: Pointer | None = None
    item_id: Pointer = ""
    expected: list[str | int] | None = Field(None, min_length=1)
    expected_file: Annotated[str | None, Relation.DATA] = None

    @model_validator(mode="after")
    def _items_come_with_expected_ones(self) -> Self:
        given = [source for source in (self.expected, self.expected_file) if source is not None]
        if len(given) != (self.items is not None):
            raise ValueError("`items` goes with exactly one of `expected` and `expected_file`")
        return self

    def links(self) -> dict[str, Link]:
        others = [Link(source=equality.file, relation=Relation.DATA) for equality in self.equals]
        return super().links() | {f"equals[{index}]": link for index, link in enumerate(others)}

    def run(self, job: Job) -> JsonObject:
        path = job.paths[self.file]
        document = read_json(path)
        _validate(document, path, job.paths[self.json_schema])
        for pointer, name in self.binds.items():
            claimed = str(bare_digest(_require(document, pointer, path)))
            if claimed != job.artifacts[name].sha256:
                shown = claimed if re.fullmatch(r"[0-9a-f]{1,64}", claimed) else "no digest"
                raise Refused(
                    f'{path} is not about "{name}": {pointer} holds {shown},'
                    f" and that file's sha256 is {job.artifacts[name].sha256}."
                )
        for equality in self.equals:
            other_path = job.paths[equality.file]
            theirs = _require(read_json(other_path), equality.other, other_path)
            if canonical(_require(document, equality.pointer, path)) != canonical(theirs):
                raise Refused(
                    f"{equality.pointer} in {path} differs from {equality.other} in {other_path}."
                )
        findings = Findings(flags=self._flags(document), coverage=self._coverage(document, job))
        return self._numbers(document, path) | {FINDINGS_KEY: findings.model_dump()}

    def _numbers(self, document: Any, path: Path) -> JsonObject:
        if self.metrics:
            return {name: _figure(_at(document, pointer)) for name, pointer in self.metrics.items()}
        numbers: JsonObject = dict(_all_numbers(document))
        if len(numbers) > _MAX_NUMBERS:
            raise BadInput(
                f"{path} has more than the limit of {_MAX_NUMBERS:,} numbers;"
                " pick some with `metrics`."
            )
        return numbers

    def _flags(self, document: Any) -> dict[str, bool | None]:
        flags = {flag: _flag(flag, _at(document, f"/{flag}")) for flag in FIT_FOR_RELEASE}
        for flag, source in self.flags.items():
            if isinstance(source, bool) and flags[flag] not in (None, source):
                raise Refused(f"The plan says that {flag} is {source}, and the evidence does not.")
            flags[flag] = source if isinstance(source, bool) else _flag(flag, _at(document, source))
        return flags

    def _coverage(self, document: Any, job: Job) -> Coverage | None:
        if self.items is None:
            return None
        path = job.paths[self.file]
        items = _require(document, self.items, path)
        if not isinstance(items, list | dict):
            raise BadInput(f"{path}: {self.items} is neither a list nor an object.")
        if isinstance(items, list):
            items = [_require(item, self.item_id, path) for item in items]
        found = Counter(map(_item_name, items))
        listed = (
            _read_expected(job.paths[self.expected_file]) if self.expected_file else self.expected
        )
        expected = set(map(_item_name, listed or []))
        return Coverage(
            expected=len(expected),
            missing=_discrepancy(expected - found.keys()),
            extra=_discrepancy(found.keys() - expected),
            repeated=_discrepancy(name for name, count in found.items() if count > 1),
        )


def _validate(document: Any, path: Path, schema_path: Path) -> None:
    import jsonschema
    import referencing
    import referencing.exceptions

    schema = read_json(schema_path)
    if not isinstance(schema, dict):
        raise BadInput(f"{schema_path} is not a JSON Schema.")
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
        # An empty registry: a schema cannot make us fetch a URL that no digest covers.
        errors = kind(schema, registry=referencing.Registry()).iter_errors(document)
        fault = jsonschema.exceptions.best_match(errors)
    except jsonschema.SchemaError as error:
        raise BadInput(f"{schema_path} is not a JSON Schema: {error.message}.") from None
    except referencing.exceptions.Unresolvable as error:
        raise BadInput(f"{schema_path} refers to {error.ref}, which it does not hold.") from None
    except RecursionError:
        raise BadInput(f"{schema_path} refers to itself without end.") from None
    if fault is not None:
        # Not the library's message, which quotes the value: it may be a prompt.
        rule = f"{fault.validator}: {json.dumps(fault.validator_value)[:120]}"
        where = "".join(
            f"/{key}" if _NAME.fullmatch(str(key)) else "/…" for key in fault.absolute_path
        )
        raise Refused(f"{path} breaks {schema_path} at {where or '/'} ({rule}).")


def _flag(flag: str, value: object) -> bool | None:
    # A count or a list can say what was skipped, but only `true` says "verified".
    counts = not FIT_FOR_RELEASE[flag] and isinstance(value, int | float | list | dict)
    return bool(value) if isinstance(value, bool) or counts else None


def _at(document: Any, pointer: str) -> Any:
    from jsonpointer import resolve_pointer

    return resolve_pointer(document, pointer, _ABSENT)


def _require(document: Any, pointer: str, path: Path) -> Any:
    value = _at(document, pointer)
    if value is _ABSENT or value is None:
        raise Refused(f"{path} has no value at {pointer}.")
    return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _figure(value: Any) -> Any:
    """One that the plan names may be written as text. Others are not read so: they may be ids."""
    if isinstance(value, str):
        with suppress(BadInput):
            value = parse_json(value, "A figure")
    return value if _is_number(value) else None


def _all_numbers(table: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in table.items() if isinstance(table, dict) else ():
        if not _NAME.fullmatch(key):
            continue
        if _is_number(value):
            yield prefix + key, value
        yield from _all_numbers(value, f"{prefix}{key}.")


def _read_expected(path: Path) -> list[Any]:
    listed = read_json(path)
    if not isinstance(listed, list) or not listed:
        raise BadInput(f"{path} is not a JSON list of the expected items.")
    return listed


def _item_name(item: Any) -> str:
    return unicodedata.normalize("NFC", item) if isinstance(item, str) else canonical(item).decode()


def _discrepancy(names: Iterable[str]) -> Discrepancy:
    ordered = sorted(names)
    return Discrepancy(count=len(ordered), examples=[*filter(_NAME.fullmatch, ordered)][:5])


KIND = Evidence
