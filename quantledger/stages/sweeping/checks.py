"""Whether what an engine reported is what it did. All of this runs outside the timed window."""

import re
from collections.abc import Iterator
from typing import Literal

from quantledger.runners.sweep.streams import Burst, Stream, TokenCounter
from quantledger.schemas.speed import Flag
from quantledger.stages.sweeping.prompts import Prompt

Replayed = Literal["honest", "hidden", "over-counted", "unproven"]

_SPECIAL = re.compile(r"<(?!0x).+>|\[[A-Z_/]+\]")
_BRIEF_SECONDS = 0.02
_LONG_WAIT_SECONDS = 0.1
_TINY_SHARE = 0.05
_JITTER_SECONDS = 0.005


def prompt_fault(
    stream: Stream, prompt: Prompt, counter: TokenCounter | None, chat: bool
) -> str | None:
    """A chat template adds tokens that we cannot count, but it never takes any away."""
    if counter is None:
        return None
    expected = counter.count(prompt.text) + counter.added
    if stream.prompt_tokens == expected or (chat and stream.prompt_tokens > expected):
        return None
    side = "fewer" if stream.prompt_tokens < expected else "more"
    return f"the engine counted {side} prompt tokens than the tokenizer"


def flags(
    stream: Stream, prompt: Prompt, counter: TokenCounter | None, wanted: int
) -> Iterator[Flag]:
    if stream.tokens != wanted:
        yield "early-stop" if stream.tokens < wanted else "overrun"
    if stream.cached_tokens:
        fresh = counter.count(prompt.body) if counter else len(prompt.body.split())
        if stream.prompt_tokens - stream.cached_tokens < fresh - 1:
            yield "cache-hit"


def buffered(burst: Burst) -> bool:
    """Whether text was held back and then sent at once, so that its pace is not the engine's.

    The earliest stream is judged, since the others may have waited in a queue.
    """
    streams = [stream for stream in burst.streams if not stream.fault and stream.tokens > 1]
    if not streams or burst.client_cpu_seconds is None:  # with no client, nothing lies between
        return False
    stream = min(streams, key=lambda each: each.times[0])
    wait, span = stream.times[0], stream.times[-1] - stream.times[0]
    if stream.server_rate and stream.tokens / stream.server_rate < 2 * span + _JITTER_SECONDS:
        return False
    # An engine reads a prompt at least as fast as it decodes, so that explains no longer wait.
    reading = stream.prompt_tokens * span / (stream.tokens - 1)
    return span < _BRIEF_SECONDS and wait > max(_LONG_WAIT_SECONDS, span / _TINY_SHARE, reading)


def tokens_at_first(stream: Stream, counter: TokenCounter | None) -> int:
    """How many tokens had arrived when the decode clock started."""
    events = stream.times.count(stream.times[0])
    if counter is None or len(stream.texts) >= stream.tokens:
        return events
    return max(events, counter.count("".join(stream.texts[:events])))


def unexplained(stream: Stream, counter: TokenCounter | None) -> int:
    """Counted tokens that neither its events nor its text account for: a suspicion, no more.

    Honest text often tokenizes into fewer tokens than it was made from.
    """
    missing = _least(stream.tokens) - len(stream.texts)
    if missing > 0 and counter:
        missing = min(missing, _least(stream.tokens) - counter.count("".join(stream.texts)))
    return max(missing, 0)


def judge_replay(suspect: Stream, replay: Stream, counter: TokenCounter | None) -> Replayed:
    """`replay` is the same prompt once more, alone and with logprobs."""
    text = "".join(replay.texts)
    same = text == "".join(suspect.texts)
    if replay.pieces and not replay.fault and (same or unexplained(replay, counter)):
        needed = _least((suspect if same else replay).tokens)
        # Servers list no token that ends inside a character. That excuses a gap, and proves none.
        excused = len(text.encode()) - len(text)
        unsent = sum(
            not piece or bool(_SPECIAL.fullmatch(piece) and piece not in text)
            for piece in replay.pieces
        )
        if len(replay.pieces) + excused < needed:
            return "over-counted"
        if len(replay.pieces) - unsent + excused < needed:
            return "hidden"
        if len(replay.pieces) - unsent >= needed and not _impossible(suspect):
            return "honest"
    return "over-counted" if _impossible(suspect) else "unproven"


def _impossible(stream: Stream) -> bool:
    """A token that was sent takes at least a byte."""
    return len("".join(stream.texts).encode()) < _least(stream.tokens)


def _least(counted: int) -> int:
    """The end-of-text token is counted and never sent, and so is a stray special token."""
    return counted - 1 - counted // 20
