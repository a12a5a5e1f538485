"""Finds which of a fixed set of n-grams occur in a stream of tokens.

A rolling hash and a bit filter discard nearly every position, and what is left is compared token
by token. So the answer is exact, and memory depends on the set alone.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Positions = NDArray[np.int64]

NOT_FOUND = -1
_MULTIPLIER = 0x9E3779B97F4A7C15
_FILTER_BITS_PER_SLOT = 4  # as a power of two
_LEAST_SLOT_BITS = 14


class NgramSet:
    """The n-grams `tokens[start : start + n]`, for each of `starts`."""

    def __init__(self, tokens: Tokens, starts: Positions, n: int) -> None:
        self.n = n
        self._tokens = tokens
        self._multiplier = np.uint64(_MULTIPLIER)
        slot_bits = max((2 * len(starts)).bit_length(), _LEAST_SLOT_BITS)
        self._shift = np.uint64(64 - slot_bits)
        self._slots = np.full(1 << slot_bits, NOT_FOUND, np.int64)
        self._filter = np.zeros(1 << (slot_bits + _FILTER_BITS_PER_SLOT - 6), np.uint64)
        self._slot_of = _insert(
            tokens, starts, n, self._multiplier, self._shift, self._slots, self._filter
        )
        self._seen_at = np.full(len(self._slots), NOT_FOUND, np.int64)

    def scan(self, stream: Tokens, position: int) -> int:
        """Note the n-grams in `stream`, which starts at `position`. Returns how many are new."""
        table = (self._multiplier, self._shift, self._slots, self._filter)
        return _scan(stream, position, self._tokens, self.n, *table, self._seen_at)

    def first_seen(self) -> Positions:
        """For each of `starts`, the position of its first occurrence, or `NOT_FOUND`."""
        return self._seen_at[self._slot_of]


@njit(cache=True)
def _hash(ngram: Tokens, multiplier: np.uint64) -> np.uint64:
    """Σ token·multiplier^(places from the end + 1), so the high bits depend on every token."""
    value = np.uint64(0)
    for token in ngram:
        value = (value + np.uint64(token)) * multiplier
    return value


@njit(cache=True)
def _filter_bit(value: np.uint64, shift: np.uint64) -> tuple[np.uint64, np.uint64]:
    bit = value >> (shift - np.uint64(_FILTER_BITS_PER_SLOT))
    return bit >> np.uint64(6), np.uint64(1) << (bit & np.uint64(63))


@njit(cache=True)
def _find_slot(stream: Tokens, at: int, slot: int, tokens: Tokens, n: int, slots: Positions) -> int:
    """From `slot` on, the one that holds the n-gram at `stream[at]`, or else the first free one."""
    while slots[slot] != NOT_FOUND:
        same = 0
        while same < n and tokens[slots[slot] + same] == stream[at + same]:
            same += 1
        if same == n:
            break
        slot = (slot + 1) & (slots.size - 1)
    return slot


@njit(cache=True)
def _insert(
    tokens: Tokens,
    starts: Positions,
    n: int,
    multiplier: np.uint64,
    shift: np.uint64,
    slots: Positions,
    bits: NDArray[np.uint64],
) -> Positions:
    slot_of = np.empty(starts.size, np.int64)
    for index, start in enumerate(starts):
        value = _hash(tokens[start : start + n], multiplier)
        word, mask = _filter_bit(value, shift)
        bits[word] |= mask
        slot_of[index] = _find_slot(tokens, start, int(np.int64(value >> shift)), tokens, n, slots)
        slots[slot_of[index]] = start
    return slot_of


@njit(cache=True, nogil=True)
def _scan(
    stream: Tokens,
    position: int,
    tokens: Tokens,
    n: int,
    multiplier: np.uint64,
    shift: np.uint64,
    slots: Positions,
    bits: NDArray[np.uint64],
    seen_at: Positions,
) -> int:
    leaving_weight = _hash(np.ones(1, np.int32), multiplier)
    for _ in range(n - 1):
        leaving_weight *= multiplier
    value = _hash(stream[: n - 1], multiplier)
    entering = stream[n - 1 :]
    new = 0
    for at in range(entering.size):
        value = (value + np.uint64(entering[at])) * multiplier
        word, mask = _filter_bit(value, shift)
        if bits[word] & mask:
            slot = _find_slot(stream, at, int(np.int64(value >> shift)), tokens, n, slots)
            if slots[slot] != NOT_FOUND and seen_at[slot] == NOT_FOUND:
                seen_at[slot] = position + at
                new += 1
        value -= np.uint64(stream[at]) * leaving_weight
    return new
