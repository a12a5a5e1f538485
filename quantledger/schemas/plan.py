"""A plan as users write it."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from quantledger.schemas.base import JsonObject, Model, Strings, as_list
from quantledger.schemas.gates import Gate

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?b?)|b?)", re.IGNORECASE)


def parse_size(value: object) -> object:
    """`2GiB` and `2G` are powers of 1024, and `2GB` is a power of 1000."""
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB or 2GiB")
    number, prefix, unit = match.groups()
    base = 1000 if unit in ("b", "B") else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def parse_duration(value: object) -> object:
    """Seconds, or a text such as `90m` or `1h30m`."""
    if not isinstance(value, str) or value.strip().replace(".", "", 1).isdigit():
        return value
    part = r"(\d+(?:\.\d+)?) *(d|h|min|m|s) *"
    if not re.fullmatch(f"(?:{part})+", text := value.strip().lower()):
        raise ValueError(f"{value!r} is not a duration; write it like 90m or 2h")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * units[unit[0]] for number, unit in re.findall(part, text))


def _is_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,119}", name):
        raise ValueError("a name has up to 120 letters, digits and the marks _ . + -")
    return name


def _calibration(value: object) -> object:
    return [] if value == "none" else as_list(value)


Size = Annotated[int, BeforeValidator(parse_size, json_schema_input_type=int | str)]
Seconds = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]
PathText = Annotated[str, Field(pattern=r"^[^\x00]+$")]
Name = Annotated[str, AfterValidator(_is_name)]
Calibration = Annotated[
    list[str] | None, BeforeValidator(_calibration, json_schema_input_type=list[str] | str)
]


class FileTable(Model):
    path: PathText
    side: Annotated[list[PathText], BeforeValidator(as_list, json_schema_input_type=Strings)] = []
    """Suffixes of files that belong to it, such as `.experts`."""
    shards: bool = True
    """Whether the first shard of a split GGUF stands for all of them."""
    published: str | None = None
    """`hf://repo/file`: an output that the hub holds stays fresh after it is deleted here."""
    derived_from: Strings = []
    calibration: Calibration = None


def _table(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


FileSpec = Annotated[FileTable, BeforeValidator(_table, json_schema_input_type=FileTable | str)]


class LimitsTable(Model):
    max_memory: Size | None = Field(None, gt=0)
    min_available: Size | None = Field(None, ge=0)
    max_swap_out: Size | None = Field(None, ge=0)
    timeout: Seconds | None = Field(None, gt=0)


def _dotted(table: object) -> object:
    """TOML reads `engine.flash_attention = [...]` as a table within a table."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, object] = {}
    for key, value in table.items():
        below = _dotted(value)
        flat |= (
            {f"{key}.{k}": v for k, v in below.items()} if isinstance(below, dict) else {key: value}
        )
    return flat


Axis = Annotated[list[JsonValue], Field(min_length=1)]


class StageTable(Model, extra="allow"):
    """The keys of every stage. The rest are its kind's config."""

    __pydantic_extra__: dict[str, JsonValue]

    kind: str
    output: FileSpec | None = None
    matrix: Annotated[dict[str, Axis], BeforeValidator(_dotted)] = {}
    requires: Strings = []

    @property
    def config(self) -> JsonObject:
        return self.__pydantic_extra__


def _name_the_implicit_gate(gates: object) -> object:
    if isinstance(gates, dict) and isinstance(gates.get("disjoint"), dict):
        return gates | {"disjoint": {"kind": "disjoint"} | gates["disjoint"]}
    return gates


class PlanFile(Model):
    release: Strings | None = None
    out: PathText = "out"
    budget: Seconds | None = Field(None, gt=0)
    limits: LimitsTable = Field(default_factory=LimitsTable)
    inputs: dict[Name, FileSpec] = {}
    engines: dict[Name, JsonObject] = {}
    """Tables that a stage's `engine`, `reference_engine` or `engines` can give by name."""
    stages: dict[Name, StageTable] = Field(min_length=1)
    gates: Annotated[dict[Name, Gate], BeforeValidator(_name_the_implicit_gate)] = {}
