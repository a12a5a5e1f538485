"""Chat messages as tokens, through the template in the model's own file."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header
from quantledger.formats.text import Message
from quantledger.formats.token_ids import Tokens
from quantledger.stages.measuring.tokenizers import Tokenizer

_PLACEHOLDER = "\ue000reply\ue001"
_MARKER_CHARACTERS = 16
_TODAY = datetime(2025, 1, 1)  # for templates that print it; the tokens must not change by the day


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        metadata = read_header(tokenizer.path).metadata
        if "tokenizer.chat_template" not in metadata:
            raise BadInput(f"{tokenizer.path} has no chat template, so it cannot read messages")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
        environment.globals["raise_exception"] = _reject
        environment.globals["strftime_now"] = _TODAY.strftime
        self._markers = {
            f"{role}_token": self._spelling(metadata[key])
            for role in ("bos", "eos")
            if (key := f"tokenizer.ggml.{role}_token_id") in metadata
        }
        self._source = metadata["tokenizer.chat_template"]
        try:
            self._template = environment.from_string(self._source)
        except (TemplateError, TypeError, RecursionError) as error:
            raise BadInput(f"The chat template of {tokenizer.path} is unusable: {error}") from error

    def encode(self, messages: list[Message], place: str) -> tuple[Tokens, list[range]]:
        """The tokens, and where each reply lies in them, with the marker that ends it."""
        text = self._render(messages, place)
        tokens = self._tokenizer.encode(text)
        turns = list(self._in_tokens(self._replies(messages, text, place), text, tokens))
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
        except Exception as error:  # a template is a program, and can raise anything
            # The message goes into a record, and one that the template builds may quote the chat.
            cause = error if str(error) in self._source else type(error).__name__
            raise BadInput(f"{place}: the model's chat template refuses it: {cause}") from None

    def _replies(self, messages: list[Message], text: str, place: str) -> Iterator[slice]:
        """The characters of each reply: what lies between the parts that stay when it is replaced.

        Rendering the chat up to a reply would not do: templates treat the last turn specially.
        """
        replies = [message.content.strip() for message in messages if message.role == "assistant"]
        blank = Message(role="assistant", content=_PLACEHOLDER)
        blanked = [blank if message.role == "assistant" else message for message in messages]
        frames = self._render(blanked, place).split(_PLACEHOLDER)
        if len(frames) != len(replies) + 1:
            raise BadInput(f"{place}: the model's chat template does not show each reply once")
        end = 0
        for reply, before, after in zip(replies, frames, frames[1:], strict=False):
            start = end + _shared_start(before, text[end : end + len(before)])
            verbatim = _shared_start(reply, text[start : start + len(reply)])
            end = text.find(after[:_MARKER_CHARACTERS], start + verbatim) if after else len(text)
            if end < 0:
                raise BadInput(f"{place}: the end of a reply cannot be found in the chat template")
            if reply:
                yield slice(start, end)

    def _in_tokens(self, replies: Iterator[slice], text: str, tokens: Tokens) -> Iterator[range]:
        encode = self._tokenizer.encode
        character = token = 0  # of the latest marker, where tokenizing can start afresh
        for reply in replies:
            first, end = (
                token + _shared_start(encode(text[character:stop]), tokens[token:])
                for stop in (reply.start, reply.stop)
            )
            closed = end < len(tokens) and self._tokenizer.ends_turn(int(tokens[end]))
            if closed and text.startswith(self._spelling(int(tokens[end])), reply.stop):
                character, token = reply.stop, end
            yield range(first, end + closed)

    def _spelling(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="replace")


def _shared_start(one: str | Tokens, other: str | Tokens) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
