"""Chat messages as tokens, through the template in the model's own file."""

import json
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header
from quantledger.formats.text import Message
from quantledger.formats.token_ids import Tokens

if TYPE_CHECKING:
    from quantledger.runners.engine import Tokenizer

_PLACEHOLDER = "\ue000reply\ue001"


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatFormat:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        metadata = read_header(tokenizer.path).metadata
        if "tokenizer.chat_template" not in metadata:
            raise BadInput(f"{tokenizer.path} has no chat template, so it cannot read messages")
        # No strftime_now: templates then fall back to a fixed date, and the tokens stay the same.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
        environment.globals["raise_exception"] = _reject
        self._markers = {
            f"{role}_token": tokenizer.piece(metadata[key]).decode(errors="replace")
            for role in ("bos", "eos")
            if (key := f"tokenizer.ggml.{role}_token_id") in metadata
        }
        try:
            self._template = environment.from_string(metadata["tokenizer.chat_template"])
        except TemplateError as error:
            raise BadInput(f"The chat template of {tokenizer.path} is unusable: {error}") from error

    def encode(self, messages: list[Message], place: str) -> tuple[Tokens, list[range]]:
        """The tokens, and where each reply lies in them, with the marker that ends it."""
        text = self._render(messages, place)
        replies = [
            self._locate(messages, index, text, place)
            for index, message in enumerate(messages)
            if message.role == "assistant" and message.content.strip()
        ]
        tokens = self._tokenizer.encode(text)
        turns = [
            range(self._tokens_in(text[:start], tokens), self._turn_end(text[:end], tokens))
            for start, end in replies
        ]
        bos = self._tokenizer.bos
        if bos is not None and tokens[:1].tolist() != [bos]:
            tokens = np.insert(tokens, 0, bos)
            turns = [range(turn.start + 1, turn.stop + 1) for turn in turns]
        return tokens, [turn for turn in turns if turn]

    def _render(self, messages: list[Message], place: str) -> str:
        try:
            return self._template.render(
                messages=[message.model_dump() for message in messages],
                add_generation_prompt=False,
                **self._markers,
            )
        except (TemplateError, TypeError) as error:
            raise BadInput(f"{place}: the model's chat template refuses it: {error}") from error

    def _locate(
        self, messages: list[Message], index: int, text: str, place: str
    ) -> tuple[int, int]:
        """The characters of one reply: those that change when it is replaced.

        Rendering the chat up to the reply would not do: templates treat the last turn specially.
        """
        replaced = list(messages)
        replaced[index] = Message(role="assistant", content=_PLACEHOLDER)
        before, found, after = self._render(replaced, place).partition(_PLACEHOLDER)
        if not found:
            raise BadInput(f"{place}: the model's chat template leaves out message {index + 1}")
        return _shared_start(_code_points(before), _code_points(text)), len(text) - _shared_start(
            _code_points(after)[::-1], _code_points(text)[::-1]
        )

    def _tokens_in(self, prefix: str, tokens: Tokens) -> int:
        return _shared_start(self._tokenizer.encode(prefix), tokens)

    def _turn_end(self, prefix: str, tokens: Tokens) -> int:
        end = self._tokens_in(prefix, tokens)
        return end + (end < len(tokens) and self._tokenizer.ends_turn(int(tokens[end])))


def _code_points(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def _shared_start(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
