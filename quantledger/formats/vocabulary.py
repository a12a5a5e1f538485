"""The tokens that a GGUF model's ids stand for."""

import hashlib
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header
from quantledger.formats.gguf_metadata import Metadata, value_type_name

MAX_VOCABULARY = 1 << 22
"""Of a model that is converted, and of a row of logits."""
TOKENS_KEY = "tokenizer.ggml.tokens"


def vocabulary(model: Path) -> list[str]:
    tokens: list[str] = _with_vocabulary(model)[TOKENS_KEY]
    return tokens


def vocabulary_digest(model: Path) -> str:
    return hashlib.sha256(_with_vocabulary(model).encoded[TOKENS_KEY]).hexdigest()


def require_same_vocabulary(a: Path, b: Path) -> None:
    """Refuse two models in which a token id does not mean the same text."""
    if vocabulary_digest(a) != vocabulary_digest(b):
        difference = _first_difference(vocabulary(a), vocabulary(b))
        raise BadInput(f"{a} and {b} have different vocabularies: {difference}")


def _first_difference(first: list[str], second: list[str]) -> str:
    if len(first) != len(second):
        return f"{len(first):,} tokens against {len(second):,}"
    for token, (one, other) in enumerate(zip(first, second, strict=True)):
        if one != other:
            return f"token {token} is {one!r} against {other!r}"
    return "some tokens differ in bytes that are not text"


def _with_vocabulary(model: Path) -> Metadata:
    metadata = read_header(model).metadata
    if TOKENS_KEY not in metadata:
        raise BadInput(f"{model} has no vocabulary: it is not a model, or not its first shard")
    if (stored := value_type_name(metadata.encoded[TOKENS_KEY])) != "array of string":
        raise BadInput(f"{model} has a vocabulary of the type {stored}, not array of string")
    return metadata
