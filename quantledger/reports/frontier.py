"""Which models are worth their size."""

from collections.abc import Mapping


def frontier(points: Mapping[str, tuple[float, float]]) -> list[str]:
    """Of (size, divergence) by name: those that no other beats on one and matches on the other."""
    best: tuple[float, float] | None = None
    names = []
    for name, point in sorted(points.items(), key=lambda item: item[1]):
        if best is None or point[1] < best[1] or point == best:
            best = point
            names.append(name)
    return names
