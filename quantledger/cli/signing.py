"""The signing key that a command line or the environment gives."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from quantledger.errors import BadInput

if TYPE_CHECKING:
    from quantledger.pipeline.envelopes import SigningKey

KeyPath = Annotated[
    Path | None,
    Option(
        metavar="NAME.key",
        help="Sign with this key. By default, the one in QUANTLEDGER_SIGNING_KEY, if that is set.",
    ),
]


def signing_key(path: Path | None) -> "SigningKey | None":
    from quantledger.formats import files
    from quantledger.pipeline.children import SIGNING_KEY_VARIABLE
    from quantledger.pipeline.envelopes import SigningKey

    if path is not None:
        if "PRIVATE KEY" in str(path):
            raise BadInput(f"Give the key's file, or put the key itself in {SIGNING_KEY_VARIABLE}.")
        return SigningKey(files.read_whole(path, files.MAX_KEY_BYTES, "a key"), str(path))
    # An empty one is refused too: CI sets a missing secret so, and would publish unsigned.
    pem = os.environ.get(SIGNING_KEY_VARIABLE)
    return None if pem is None else SigningKey(os.fsencode(pem), SIGNING_KEY_VARIABLE)
