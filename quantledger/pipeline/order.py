"""Puts stages in an order in which they can run."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from quantledger.errors import BadInput


def ordered(needs: Mapping[str, Collection[str]], first: Iterable[str] = ()) -> list[str]:
    """Each after all that it needs, and otherwise as written."""
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise BadInput(f"These stages form a cycle: {' → '.join(error.args[1])}.") from None
    placed: dict[str, None] = {}
    pending = [*first, *needs][::-1]
    while pending:
        if waiting := [name for name in needs[pending[-1]] if name not in placed]:
            pending += waiting[::-1]
        else:
            placed[pending.pop()] = None
    return list(placed)
