"""Names in a sentence."""

from collections.abc import Iterable


def listed(names: Iterable[str], most: int) -> str:
    """Each name once. Those after the first `most` are only counted."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - most:,} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + more
