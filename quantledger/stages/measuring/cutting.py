"""Cuts documents into named windows. A name does not depend on which other windows are kept."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats.token_ids import Tokens
from quantledger.formats.windows import Window
from quantledger.stages.measuring.corpus import TokenDocument, token_documents
from quantledger.stages.measuring.selection import evenly_spaced, fair_shares
from quantledger.stages.measuring.settings import CutsWindows
from quantledger.stages.measuring.tokenizers import Tokenizer

Cut = tuple[Window, Tokens]


@dataclass
class _Domain:
    cuts: list[Cut] = field(default_factory=list)
    short_documents: int = 0
    longest: int = 0
    has_chats: bool = False


@dataclass(frozen=True)
class Tally:
    """What `WindowsMetrics` says, and the windows alone do not show."""

    domains: dict[str, int]
    short_documents: int


def cut_windows(
    path: Path, tokenizer: Tokenizer | None, settings: CutsWindows
) -> tuple[list[Cut], Tally]:
    enough = settings.windows if settings.spacing == "consecutive" else None
    domains: dict[str, _Domain] = {}
    for document in token_documents(path, tokenizer):
        domain = domains.setdefault(document.domain, _Domain())
        if enough and len(domain.cuts) >= enough:
            continue
        # A window more than is needed, so that stopping early makes no false tail.
        tokens = document.tokens((enough + 1) * settings.ctx if enough and settings.ctx else None)
        cuts = list(_cut(document, tokens, settings, tokenizer))
        domain.cuts += cuts
        domain.short_documents += not cuts
        domain.longest = max(domain.longest, len(tokens))
        domain.has_chats |= document.turns is not None

    for name, domain in domains.items():
        if not domain.cuts:
            raise _too_short(f"{path} ({name})" if path.is_dir() else str(path), domain, settings)
    shares = fair_shares([len(domain.cuts) for domain in domains.values()], settings.windows)
    chosen: list[Cut] = []
    for domain, share in zip(domains.values(), shares, strict=True):
        even = settings.spacing == "even"
        chosen += evenly_spaced(domain.cuts, share) if even else domain.cuts[:share]
    counts = dict(zip(domains, shares, strict=True))
    return chosen, Tally(counts, sum(domain.short_documents for domain in domains.values()))


def _cut(
    document: TokenDocument, tokens: Tokens, settings: CutsWindows, tokenizer: Tokenizer | None
) -> Iterator[Cut]:
    def cut(name: str, tokens: Tokens, prompt: int) -> Cut:
        return Window(name=name, domain=document.domain, length=len(tokens), prompt=prompt), tokens

    if document.prompt is not None:
        yield cut(document.name, tokens, document.prompt)
        return
    bos = tokenizer.bos if tokenizer else None
    if document.turns is not None:
        spans = _turn_spans(document.turns, settings)
    elif settings.ctx is not None:
        spans = _text_spans(len(tokens), settings.ctx, settings)
    else:
        # With its BOS, a short document would match only at the start of another.
        whole = tokens[bos is not None :]
        if len(whole) > settings.prompt:
            yield cut(document.name, whole, settings.prompt)
        return
    for number, (start, first_scored, end) in enumerate(spans, 1):
        window = tokens[start:end].copy()
        if bos is not None:
            window[0] = bos
        yield cut(f"{document.name}#{number}", window, first_scored - start)


def _text_spans(length: int, ctx: int, settings: CutsWindows) -> Iterator[tuple[int, int, int]]:
    least = max(settings.prompt, 1) + 1 if settings.tail else ctx
    for start in range(0, length - least + 1, ctx):
        yield start, start + settings.prompt, min(start + ctx, length)


def _turn_spans(turns: list[range], settings: CutsWindows) -> Iterator[tuple[int, int, int]]:
    """Every token of every reply is scored once, after as much of the chat as fits."""
    previous_end = 0
    for turn in turns:
        if settings.ctx is None:
            yield max(previous_end - 1, 0), turn.start, turn.stop
            previous_end = turn.stop
            continue
        first = turn.start
        while first < turn.stop:
            end = first + _part_length(first, turn.stop, settings.ctx, max(settings.prompt, 1))
            yield max(end - settings.ctx, 0), first, end
            first = end


def _part_length(first: int, stop: int, ctx: int, prompt: int) -> int:
    """The fewest parts, and even ones: a stub of a token or two would overlap any other chat."""
    left, room, later_room = stop - first, ctx - min(prompt, first), ctx - prompt
    later_parts = max(ceil((left - room) / later_room), 0)
    return max(ceil(left / (later_parts + 1)), left - later_parts * later_room)


def _too_short(place: str, domain: _Domain, settings: CutsWindows) -> BadInput:
    if domain.has_chats:
        return BadInput(f"{place} has no assistant message to score")
    needed = settings.ctx if settings.ctx and not settings.tail else max(settings.prompt, 1) + 1
    return BadInput(
        f"{place} is shorter than one window: that takes {needed} tokens, "
        f"and its longest document has {domain.longest}"
    )
