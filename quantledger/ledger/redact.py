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

# These end a secret's name whatever comes before them. The weak ones only as a word of their own.
_STRONG = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|api[_-]?key|signature)"
_WEAK = r"(?<![a-z])(?:key|auth|sig)"
_SECRET_NAME = re.compile(rf"(?:{_STRONG}|{_WEAK})$|secret|passw(?:or)?d", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    r"(?P<lead>://)(?P<secret>[^/\s]{1,512})(?=@)"
    r"|(?P<lead2>\b(?:Bearer|Authorization: ?\w{1,12}) |(?<!\S)-u (?=[^\s:]{1,64}:)"
    rf"|(?:{_STRONG}|{_WEAK})[\"']?(?:=|: ?)[\"']?|(?<!\S)--[\w-]{{0,32}}{_STRONG} "
    r"|\b(?=(?:hf_|sk-|gh[pousr]_|github_pat_)[\w-]{16}))(?P<secret2>[^\s\"'&]+)",
    re.IGNORECASE,
)
_ABSOLUTE_PATH = re.compile(r"(?<![\w.~/-])/[^\s\"']*")
_SHORTEST_AMBIENT_SECRET = 8


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


@cache
def _mark(text: str) -> str:
    """It changes with the text, so that a stage goes stale when a hidden value changes.

    It is slow to compute and 32 bits long, so it gives little help to someone who guesses.
    """
    return hashlib.scrypt(os.fsencode(text), salt=b"quantledger", n=2**14, r=8, p=1, dklen=4).hex()


def mask(secret: str) -> str:
    return secret if secret.startswith(SECRET_MARK) else f"{SECRET_MARK}{_mark(secret)}>"


def _is_ambient_secret(name: str, value: str) -> bool:
    # CACHE_KEY=quantized must not hide that word in every path.
    a_word = re.search(f"{_WEAK}$", name, re.IGNORECASE) and value.isalpha()
    long_enough = len(value) >= _SHORTEST_AMBIENT_SECRET
    return is_secret_name(name) and long_enough and not a_word and not value.startswith("/")


class Redactor:
    def __init__(self, root: Path) -> None:
        self._ambient = [
            text for name, text in os.environ.items() if _is_ambient_secret(name, text)
        ]
        self._folders = [
            (re.compile(rf"(?<![\w.~-]){re.escape(str(folder))}(?![\w.-])"), short)
            for folder, short in ((root, "."), (Path.home(), "~"))
            if folder.name
        ]
        names = [r"(?<=^/home/)[^/]+", r"(?<=^/Users/)[^/]+"]
        with suppress(KeyError, OSError):  # a container's user may have no name
            names.append(rf"(?<=/){re.escape(getpass.getuser())}(?![\w.-])")
        self._user = re.compile("|".join(names))

    def text(self, text: str) -> str:
        text = _SECRET_IN_TEXT.sub(_mask_match, text)
        for secret in self._ambient:
            if secret in text:
                text = text.replace(secret, mask(secret))
        for pattern, short in self._folders:
            text = pattern.sub(short, text)
        return _ABSOLUTE_PATH.sub(self._without_users, text)

    def _without_users(self, path: re.Match[str]) -> str:
        return self._user.sub(lambda user: f"<user:{_mark(user[0])}>", path[0])

    def value(self, value: Any, name: str = "") -> Any:
        """Redact any JSON value. `name` is the key or the flag that it follows."""
        if isinstance(value, str):
            login = name in ("-u", "--user") and ":" in value
            return mask(value) if value and (login or is_secret_name(name)) else self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            flags = [
                "",
                *(str(item) if re.fullmatch(r"--?[\w-]+", str(item)) else "" for item in value),
            ]
            return [self.value(item, flag) for item, flag in zip(value, flags, strict=False)]
        return value


def _mask_match(found: re.Match[str]) -> str:
    return (found["lead"] or found["lead2"] or "") + mask(found["secret"] or found["secret2"])
