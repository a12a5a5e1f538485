"""Keeps secrets, user names and home paths out of records, which are public."""

import getpass
import hashlib
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

SECRET_MARK = "<secret:"

_SECRET_WORD = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|apikey|auth|key)"
_SECRET_NAME = re.compile(rf"(?:^|[_-]){_SECRET_WORD}$|secret|passw(?:or)?d", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    r"(?P<lead>://(?=[^/\s]+@)|\b(?:Bearer|Basic) (?=[\w.~+/=-]{8})"
    rf"|(?<![a-z]){_SECRET_WORD}(?:=|: | (?=\S{{16}}))|\b(?=(?:hf_|sk-|gh[pousr]_)[\w-]{{16}}))"
    r"(?P<secret>[^\s\"'&@]+)",
    re.IGNORECASE,
)
_SHORTEST_AMBIENT_SECRET = 8


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


@cache
def mask(secret: str) -> str:
    """A mark that changes with the value: what only looks like a secret must still stale a stage.

    It is slow to compute and 32 bits long, so it gives little help to someone who guesses.
    """
    mark = hashlib.scrypt(os.fsencode(secret), salt=b"quantledger", n=2**14, r=8, p=1, dklen=4)
    return f"{SECRET_MARK}{mark.hex()}>"


class Redactor:
    def __init__(self, root: Path) -> None:
        self._ambient = [
            value
            for name, value in os.environ.items()
            if is_secret_name(name) and len(value) >= _SHORTEST_AMBIENT_SECRET and value[0] != "/"
        ]
        self._paths = [
            (re.compile(rf"(?<![\w.~-]){re.escape(str(folder))}(?![\w.-])"), short)
            for folder, short in ((root, "."), (Path.home(), "~"))
            if folder.name
        ]
        self._paths.append((re.compile(r"(?<![\w.~-])/(?:home|Users)/[^/\s]+"), "~"))
        with suppress(KeyError, OSError):  # a container's user may have no name
            user = re.escape(getpass.getuser())
            self._paths.append(
                (re.compile(rf"((?<![\w.~-])/(?:\S*?/)?){user}(?![\w.-])"), r"\1<user>")
            )

    def text(self, text: str) -> str:
        text = _SECRET_IN_TEXT.sub(lambda found: found["lead"] + mask(found["secret"]), text)
        for secret in self._ambient:
            if secret in text:
                text = text.replace(secret, mask(secret))
        for pattern, replacement in self._paths:
            text = pattern.sub(replacement, text)
        return text

    def value(self, value: Any, name: str = "") -> Any:
        """Redact any JSON value. `name` is the key or the flag that it follows."""
        if isinstance(value, str):
            return mask(value) if value and is_secret_name(name) else self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            flags = [item if re.fullmatch(r"--?[\w-]+", str(item)) else "" for item in value]
            return [
                self.value(item, str(flag)) for item, flag in zip(value, ["", *flags], strict=False)
            ]
        return value
