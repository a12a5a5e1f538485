"""The values that each healable type can store. A new type adds a line here and a packer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quantledger.kernels import packing
from quantledger.kernels.packing import Blocks, Bytes

Floats = NDArray[np.float32]
Uneven = Floats | None
UNEVEN_LEVELS = 16


@dataclass(frozen=True)
class Grid:
    """The weights of a group are `scale · level + offset`, each with a level of its own."""

    levels: tuple[int, ...]
    """Rising. A code is an index into them."""
    group: int
    pack: Callable[[Blocks], Bytes]
    reach: tuple[float, float]
    """The scale search puts a group's extremes between these multiples of the grid's ends."""
    has_offset: bool = False
    steps: tuple[int, int] | None = None
    """Where set, the groups in 256 weights share fp16 units, and their scales and offsets are
    whole multiples of those, in this range. Otherwise each is an fp16 number of its own."""

    @property
    def block(self) -> int:
        return 256 if self.steps else self.group

    @cached_property
    def uneven(self) -> Uneven:
        """The levels, or None if plain rounding finds the nearest."""
        if (np.diff(self.levels) == 1).all():
            return None
        return np.array(self.levels, np.float32).reshape(UNEVEN_LEVELS)

    @cached_property
    def trials(self) -> Floats:
        """Where the search puts a group's (lowest, highest) weight, in levels: (trials, 2).

        With no offset both entries place the weight of largest magnitude. Trying it at either
        end gives scales of both signs, which mirrors a lopsided grid at no cost.
        """
        low, high = self.levels[0], self.levels[-1]
        if self.has_offset:
            margins = (np.linspace(*self.reach, 5) - 1) * (high - low) / 2
            pairs = [(low - below, high + above) for below in margins for above in margins]
        else:
            reaches = np.linspace(*self.reach, 14)
            pairs = [(end * reach, end * reach) for end in (low, high) for reach in reaches]
        return np.array(pairs, np.float32)

    def codes(self, levels: Floats) -> Bytes:
        above_lowest = (levels - self.levels[0]).astype(np.uint8)
        if self.uneven is None:
            return above_lowest
        every_integer = np.arange(self.levels[0], self.levels[-1] + 1)
        return np.searchsorted(self.levels, every_integer).astype(np.uint8)[above_lowest]

    def values(self, blocks: Blocks) -> Floats:
        """The weights that `blocks` stand for, shaped like their codes."""
        levels = np.array(self.levels, np.float32)[blocks.codes]
        groups = levels.reshape(len(levels), -1, self.group)
        groups *= (blocks.scale_unit.astype(np.float32) * blocks.scale_steps)[..., None]
        if self.has_offset:
            groups += (blocks.offset_unit.astype(np.float32) * blocks.offset_steps)[..., None]
        return levels


def _integers(low: int, high: int) -> tuple[int, ...]:
    return tuple(range(low, high + 1))


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GRIDS = {
    "Q2_0": Grid(_integers(-1, 2), 64, packing.q2_0, (0.8, 2.4)),
    "Q4_0": Grid(_integers(-8, 7), 32, packing.q4_0, (0.8, 1.22)),
    "Q4_1": Grid(_integers(0, 15), 32, packing.q4_1, (0.91, 1.11), has_offset=True),
    "Q5_0": Grid(_integers(-16, 15), 32, packing.q5_0, (0.86, 1.1)),
    "Q5_1": Grid(_integers(0, 31), 32, packing.q5_1, (0.945, 1.05), has_offset=True),
    # Without -128, which ggml never writes and its sign-flipping dot products need not survive.
    "Q8_0": Grid(_integers(-127, 127), 32, packing.q8_0, (0.92, 1.003)),
    "IQ4_NL": Grid(_NONLINEAR, 32, packing.q4_0, (0.8, 1.22)),
    "IQ4_XS": Grid(_NONLINEAR, 32, packing.iq4_xs, (0.8, 1.22), steps=(-32, 31)),
    "Q2_K": Grid(_integers(0, 3), 16, packing.q2_k, (0.8, 1.8), has_offset=True, steps=(0, 15)),
    "Q3_K": Grid(_integers(-4, 3), 16, packing.q3_k, (0.75, 1.5), steps=(-32, 31)),
    "Q4_K": Grid(_integers(0, 15), 32, packing.q4_k, (0.91, 1.11), has_offset=True, steps=(0, 63)),
    "Q5_K": Grid(_integers(0, 31), 32, packing.q5_k, (0.945, 1.05), has_offset=True, steps=(0, 63)),
    "Q6_K": Grid(_integers(-32, 31), 16, packing.q6_k, (0.83, 1.04), steps=(-128, 127)),
}
