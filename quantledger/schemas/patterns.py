"""A scope: regular expressions, each searched for anywhere in a name."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from quantledger.schemas.base import Strings


def checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.200} is not a regular expression: {error}") from None
    return pattern


Patterns = Annotated[
    Strings, Field(min_length=1), AfterValidator(lambda typed: list(map(checked_pattern, typed)))
]


def matching(patterns: Iterable[str], names: Iterable[str]) -> set[str]:
    compiled = [re.compile(pattern) for pattern in patterns]
    return {name for name in names if any(pattern.search(name) for pattern in compiled)}
