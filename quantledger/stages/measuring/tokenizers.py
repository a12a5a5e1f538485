"""A model's tokenizer, for models that only an outside engine may be able to run."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header
from quantledger.formats.gguf_layout import lay_out
from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.token_ids import Tokens
from quantledger.formats.vocabulary import vocabulary


class Tokenizer(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def size(self) -> int: ...
    @property
    def bos(self) -> int | None: ...
    def encode(self, text: str) -> Tokens: ...
    def piece(self, token: int) -> bytes: ...
    def ends_turn(self, token: int) -> bool: ...


class LazyTokenizer:
    """Loads the embedded engine only when there is text, so token ids are read without it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def size(self) -> int:
        return len(vocabulary(self.path))

    @property
    def bos(self) -> int | None:
        return self._loaded.bos

    def encode(self, text: str) -> Tokens:
        return self._loaded.encode(text)

    def piece(self, token: int) -> bytes:
        return self._loaded.piece(token)

    def ends_turn(self, token: int) -> bool:
        return self._loaded.ends_turn(token)

    @cached_property
    def _loaded(self) -> Tokenizer:
        from quantledger.runners import engine

        try:
            return engine.Tokenizer(self.path)
        except BadInput as error:
            # An architecture that is newer than the engine mostly has a tokenizer that it knows.
            encoded = read_header(self.path).metadata.encoded
            alone = {key: value for key, value in encoded.items() if key.startswith("tokenizer.")}
            with TemporaryDirectory() as folder:
                header = lay_out(alone | {"general.architecture": encode_value("llama")}, []).header
                (path := Path(folder, "tokenizer.gguf")).write_bytes(header)
                try:
                    return engine.Tokenizer(path)
                except BadInput:
                    raise error from None


def stored_spelling(model: Path) -> Callable[[int], bytes]:
    """A token's bytes from the model's header alone. It is for showing, and need not be exact."""
    from gguf.vocab import bytes_to_unicode

    tokens = vocabulary(model)
    if read_header(model).metadata.get("tokenizer.ggml.model") != "gpt2":
        return lambda token: tokens[token].replace("\u2581", " ").encode()
    spelled = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
    return lambda token: b"".join(spelled.get(letter, letter.encode()) for letter in tokens[token])
