"""The DSSE envelope around a receipt or a detached signature."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from quantledger.errors import BadInput, Refused
from quantledger.formats.strict_json import read_json
from quantledger.schemas.explain import explain
from quantledger.schemas.receipt import (
    PAYLOAD_TYPE,
    Envelope,
)


@dataclass(frozen=True)
class SigningKey:
    pem: bytes
    name: str

    def __post_init__(self) -> None:
        seal(b"", self)  # A wrong key is refused now, and not after hours of measuring.


@dataclass(frozen=True)
class Sealed:
    """An envelope, decoded. Signatures are over these exact payload bytes."""

    payload: bytes
    signatures: list[bytes]


def seal(payload: bytes, key: SigningKey | None = None) -> bytes:
    signatures = []
    if key is not None:
        from quantledger.ledger.signing import sign

        signatures.append(sign(payload, key.pem, key.name).model_dump())
    encoded = base64.b64encode(payload).decode()
    document = {"payloadType": PAYLOAD_TYPE, "payload": encoded, "signatures": signatures}
    return json.dumps(document, indent=2).encode() + b"\n"


def unseal(path: Path) -> Sealed:
    try:
        found = Envelope.model_validate(read_json(path))
    except ValidationError as error:
        raise BadInput(f"{path} is not a receipt: {explain(error, Envelope)}") from None
    try:
        return Sealed(_decode(found.payload), [_decode(each.sig) for each in found.signatures])
    except ValueError:
        raise Refused(f"{path} is damaged: its payload or a signature is not base64.") from None


def _decode(text: str) -> bytes:
    """DSSE allows both base64 alphabets."""
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)


def is_envelope(path: Path) -> bool:
    try:
        unseal(path)
    except (BadInput, Refused):
        return False
    return True
