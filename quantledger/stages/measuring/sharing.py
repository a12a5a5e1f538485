"""Finds the n-grams that windows share with calibration data, which is streamed past them."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from quantledger.formats.token_ids import Tokens
from quantledger.formats.windows import Window, WindowSet
from quantledger.kernels.ngrams import NOT_FOUND, NgramSet, Positions
from quantledger.schemas.metrics import OverlapMetrics, OverlapSpan, WindowOverlap
from quantledger.stages.measuring.corpus import TokenDocument

SPANS_PER_WINDOW = 8


@dataclass
class _Matched:
    """The calibration documents that held something, and where each starts in the stream."""

    starts: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    stream_length: int = 0


def find_overlap(
    window_set: WindowSet, calibration: Iterable[TokenDocument], n: int
) -> OverlapMetrics:
    """Every n-gram of every window is looked for, and so is a whole scored span shorter than n."""
    starts_by_length: dict[int, list[Positions]] = defaultdict(list)
    offsets = np.cumsum([0, *(window.length for window in window_set.windows)])
    for window, offset in zip(window_set.windows, offsets, strict=False):
        starts_by_length[n].append(offset + np.arange(window.length - n + 1))
        if (scored := window.length - window.prompt) < n:
            starts_by_length[scored].append(np.array([offset + window.prompt]))
    starts = {length: np.concatenate(parts) for length, parts in starts_by_length.items()}
    sets = [NgramSet(window_set.tokens, starts[length], length) for length in starts]

    matched = _stream(calibration, sets, n)

    hits = np.concatenate([_hits(ngrams, starts[ngrams.n]) for ngrams in sets])
    hits = hits[np.argsort(hits[:, 0], kind="stable")]
    bounds = np.searchsorted(hits[:, 0], offsets)
    document_starts = np.array(matched.starts)
    overlapping = [
        _describe(window, hits[low:high] - [offset, offset, 0], document_starts, matched.names)
        for window, offset, low, high in zip(
            window_set.windows, offsets, bounds, bounds[1:], strict=False
        )
        if low < high
    ]
    return OverlapMetrics(
        n=n,
        windows=len(window_set.windows),
        calibration_tokens=matched.stream_length,
        overlapping=overlapping,
    )


def _stream(calibration: Iterable[TokenDocument], sets: list[NgramSet], n: int) -> _Matched:
    """Each chunk is scanned while the next is read."""

    def scan(tokens: Tokens, position: int) -> int:
        return sum(ngrams.scan(tokens, position) for ngrams in sets)

    matched = _Matched()
    with ThreadPoolExecutor(1) as scanner:
        for document in calibration:
            start, new, scanning = matched.stream_length, 0, None
            carried: Tokens = np.empty(0, np.int32)
            for chunk in document.chunks:
                tokens = np.concatenate([carried, chunk])
                new += scanning.result() if scanning else 0
                scanning = scanner.submit(scan, tokens, matched.stream_length - len(carried))
                matched.stream_length += len(chunk)
                carried = tokens[max(len(tokens) - n + 1, 0) :]
            if new + (scanning.result() if scanning else 0):
                matched.starts.append(start)
                matched.names.append(document.name)
    return matched


def _hits(ngrams: NgramSet, starts: Positions) -> Positions:
    """Rows of (start, end, position in the calibration stream)."""
    seen = ngrams.first_seen()
    found = seen != NOT_FOUND
    return np.stack([starts[found], starts[found] + ngrams.n, seen[found]], axis=1)


def _describe(
    window: Window, hits: Positions, document_starts: Positions, document_names: list[str]
) -> WindowOverlap:
    """Joins neighbouring hits that are also neighbours in one calibration document."""
    starts, ends, positions = hits.T
    scored = ends > window.prompt
    documents = np.searchsorted(document_starts, positions, side="right") - 1
    continues = (np.diff(starts) == 1) & (np.diff(positions) == 1) & (np.diff(documents) == 0)
    continues &= np.diff(ends) == 1
    firsts = np.flatnonzero(np.append(True, ~continues))
    lasts = np.append(firsts[1:], len(hits)) - 1
    scored_first = np.argsort(~scored[lasts], kind="stable")[:SPANS_PER_WINDOW]
    spans = [
        OverlapSpan(
            start=int(starts[first]),
            end=int(ends[last]),
            scored=bool(scored[last]),
            document=document_names[documents[first]],
            offset=int(positions[first] - document_starts[documents[first]]),
        )
        for first, last in zip(firsts[scored_first], lasts[scored_first], strict=True)
    ]
    return WindowOverlap(
        window=window.name, scored=int(scored.sum()), context=int((~scored).sum()), spans=spans
    )
