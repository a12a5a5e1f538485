"""Reads tokenizer.model, a SentencePiece protobuf, by field number."""

import struct
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from quantledger.errors import BadInput
from quantledger.formats.files import read_whole
from quantledger.formats.hub_folder import Unsupported

MAX_BYTES = 32 << 20

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _BYTE_FALLBACK = 3, 35
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZES_SPACES = 2, 3, 4
_BPE = 2


class Token(NamedTuple):
    text: str
    score: float
    type: int
    """SentencePiece and GGUF number the types alike."""


class SentencePieces(NamedTuple):
    tokens: list[Token]
    adds_space_prefix: bool


def _fields(message: bytes) -> dict[int, list[Any]]:
    fields = defaultdict(list)
    found = UnknownFieldSet(Empty.FromString(message))
    for index in range(len(found)):
        fields[found[index].field_number].append(found[index].data)
    return fields


def _single(message: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _fields(message).items()}


def read_sentence_pieces(path: Path) -> SentencePieces:
    data = read_whole(path, MAX_BYTES, "a SentencePiece model")
    try:
        model = _fields(data)
        trainer, normalizer = _single(model[_TRAINER][0]), _single(model[_NORMALIZER][0])
        tokens = [
            Token(
                piece[_TEXT].decode(),
                struct.unpack("<f", struct.pack("<I", piece.get(_SCORE, 0)))[0],
                piece.get(_TYPE, 1),
            )
            for piece in map(_single, model[_PIECES])
        ]
    except (DecodeError, LookupError, TypeError, AttributeError, ValueError, struct.error):
        raise BadInput(f"{path} is not a whole SentencePiece model") from None
    if trainer.get(_ALGORITHM) != _BPE or not trainer.get(_BYTE_FALLBACK):
        raise Unsupported(f"{path} is not BPE with byte fallback, as Llama's tokenizer is")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZES_SPACES, True):
        raise Unsupported(f"{path} normalizes text, which the engine would not do")
    return SentencePieces(tokens, bool(normalizer.get(_DUMMY_PREFIX, True)))
