"""Choosing a limited number of windows so that no source crowds out the others."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """The middle item of each of `count` equal stretches."""
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def fair_shares(sizes: Sequence[int], total: int | None) -> list[int]:
    """Split `total` equally. What a small group cannot use goes to the larger ones."""
    if total is None or total >= sum(sizes):
        return list(sizes)
    level, too_high = 0, max(sizes)
    while too_high - level > 1:
        middle = (level + too_high) // 2
        if sum(min(size, middle) for size in sizes) <= total:
            level = middle
        else:
            too_high = middle
    shares = [min(size, level) for size in sizes]
    with_more = [index for index, size in enumerate(sizes) if size > level]
    for index in evenly_spaced(with_more, total - sum(shares)):
        shares[index] += 1
    return shares
