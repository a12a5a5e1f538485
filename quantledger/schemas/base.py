"""The base model and the small types that the others share."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, StringConstraints


class Model(BaseModel):
    # Validators are built on first use, so a command pays only for the models that it touches.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def bare_digest(value: object) -> object:
    """As other tools write one: in capitals, or after `sha256:`."""
    return value.strip().lower().removeprefix("sha256:") if isinstance(value, str) else value


Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Strings = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
"""A list that may be typed as one bare string."""
JsonObject = dict[str, JsonValue]

_Item = TypeVar("_Item")
Many = Annotated[list[_Item], Field(fail_fast=True)]
"""A list that may be long. Validation stops at its first mistake, rather than collect them all."""
ByName = Annotated[dict[str, _Item], Field(fail_fast=True)]
"""The same for a table."""
