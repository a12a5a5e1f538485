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
_FILTER_BITS_PER_SLOT = 5  # as a power of two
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
        starts, hashes = _sift(stream, self.n, self._multiplier, self._shift, self._filter)
        table = (self._tokens, self.n, self._slots, self._seen_at)
        return _confirm(stream, position, starts, hashes >> self._shift, *table)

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
def _find_slot(
    stream: Tokens, at: int, home: np.int64, tokens: Tokens, n: int, slots: Positions
) -> int:
    """From `home` on, the slot with the n-gram at `stream[at]`, or else the first free one."""
    slot = int(home)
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
        slot_of[index] = _find_slot(tokens, start, np.int64(value >> shift), tokens, n, slots)
        slots[slot_of[index]] = start
    return slot_of


@njit(cache=True, nogil=True)
def _sift(
    stream: Tokens, n: int, multiplier: np.uint64, shift: np.uint64, bits: NDArray[np.uint64]
) -> tuple[Positions, NDArray[np.uint64]]:
    """Where the n-grams start that pass the filter, and their hashes. It never branches on data."""
    entering = stream[n - 1 :]
    starts, values = np.empty(entering.size, np.int64), np.empty(entering.size, np.uint64)
    leaving_weight = np.uint64(1)
    for _ in range(n):
        leaving_weight *= multiplier
    value = _hash(stream[: n - 1], multiplier)
    passed = np.uint64(0)
    for start in range(entering.size):
        value = (value + np.uint64(entering[start])) * multiplier
        starts[passed], values[passed] = start, value
        word, mask = _filter_bit(value, shift)
        passed += np.uint64(bits[word] & mask != 0)
        value -= np.uint64(stream[start]) * leaving_weight
    return starts[:passed], values[:passed]


@njit(cache=True, nogil=True)
def _confirm(
    stream: Tokens,
    position: int,
    starts: Positions,
    homes: NDArray[np.uint64],
    tokens: Tokens,
    n: int,
    slots: Positions,
    seen_at: Positions,
) -> int:
    new = 0
    for index, start in enumerate(starts):
        slot = _find_slot(stream, start, np.int64(homes[index]), tokens, n, slots)
        if slots[slot] != NOT_FOUND and seen_at[slot] == NOT_FOUND:
            seen_at[slot] = position + start
            new += 1
    return new
