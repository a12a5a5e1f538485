"""Ed25519 keys in PEM files, and DSSE signatures made with them."""

import base64
import os
from functools import partial
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib import dsse, signer
from securesystemslib.exceptions import UnverifiedSignatureError

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.schemas.receipt import PAYLOAD_TYPE, Signature


def generate_keys(private_path: Path, public_path: Path) -> str:
    """Return the key's id."""
    for path in (private_path, public_path):
        if files.exists(path):
            raise BadInput(f"{path} already exists, and a key is never overwritten.")
    key = Ed25519PrivateKey.generate()
    key_signer = signer.CryptoSigner(key)
    with open(private_path, "xb", opener=partial(os.open, mode=0o600)) as file:
        file.write(key_signer.private_bytes)
    pem, layout = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    public_path.write_bytes(key.public_key().public_bytes(pem, layout))
    return key_signer.public_key.keyid


def sign(payload: bytes, private_pem: bytes, key_name: str) -> Signature:
    try:
        key = signer.CryptoSigner(serialization.load_pem_private_key(private_pem, password=None))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise BadInput(f"{key_name} is not a private key from `quantledger keygen`.") from None
    made = dsse.Envelope(payload, PAYLOAD_TYPE, {}).sign(key)
    return Signature(keyid=made.keyid, sig=base64.b64encode(bytes.fromhex(made.signature)).decode())


def require_signature(payload: bytes, signatures: list[bytes], public_path: Path) -> str:
    """Return the key's id. DSSE's own key ids are only hints, so every signature is tried."""
    pem = files.read_whole(public_path, files.MAX_KEY_BYTES, "a key")
    try:
        key = signer.SSlibKey.from_crypto(serialization.load_pem_public_key(pem))
    except (ValueError, UnsupportedAlgorithm):
        raise BadInput(f"{public_path} is not a public key from `quantledger keygen`.") from None
    if not signatures:
        raise Refused("It is not signed.")
    signed = dsse.Envelope(payload, PAYLOAD_TYPE, {}).pae()
    for signature in signatures:
        try:
            key.verify_signature(signer.Signature(key.keyid, signature.hex()), signed)
        except UnverifiedSignatureError:
            continue
        return key.keyid
    raise Refused(f"It was not signed with the key in {public_path}, or was changed afterwards.")
