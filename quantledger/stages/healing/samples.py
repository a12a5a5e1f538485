"""What the two streams hold at a weight, as the tokens that each of its matrices is fitted to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from quantledger.kernels.drift import measure_and_fade
from quantledger.kernels.grids import Floats
from quantledger.kernels.solver import Hessian
from quantledger.stages.healing.metrics import Coverage
from quantledger.stages.healing.pairing import Pair

PRIOR_TOKENS = 256
MASSIVE = 3.0
"""No token counts for more than one whose input has this many times the median norm."""

Matrix = Callable[[slice], Floats]
"""Gives a tensor's values, by rows."""


@dataclass(frozen=True)
class Sample:
    """The tokens of one matrix. `inputs` are the student's, scaled by how much each counts."""

    places: slice | NDArray[np.intp]
    """Among the student's rows."""
    inputs: Floats
    hessian: Hessian
    pull: Callable[[slice, Floats], Floats]
    """From some of the matrix's rows and their reference values."""


class Site(Protocol):
    rows: int
    """How many the student has."""

    def sample(self, expert: int) -> Sample: ...


def _taming(inputs: Floats) -> Floats:
    """Each token's share, from (tokens, slots, inputs) of both streams: 1 unless it is massive.

    An attention sink can be a thousand times the others, and its drift would drown theirs.
    """
    norms = np.sqrt(np.maximum(*np.split(np.vecdot(inputs, inputs).max(axis=1), 2)))
    most = MASSIVE * np.median(norms) or np.inf
    shares: Floats = np.reciprocal(np.maximum(1, norms / np.float32(most)))
    return shares


def _sample_of_inputs(
    places: slice | NDArray[np.intp], gap: Floats, student: Floats, hessian: Hessian
) -> Sample:
    # E = gap · Wᵀ, so this one square matrix gives every weight's pull.
    cross = gap.T @ student
    return Sample(places, student, hessian, lambda _, weights: weights @ cross)


class Product:
    """The input of plain products, (rows, inputs), the teacher's rows first."""

    def __init__(self, inputs: Floats) -> None:
        self._teacher, self._student = np.split(inputs, 2)
        self._inputs, self.rows = inputs, len(self._student)

    @cached_property
    def shares(self) -> Floats:
        return _taming(self._inputs[:, None])

    def sample(self, expert: int) -> Sample:
        student, gap = self._student, self._teacher - self._student
        if self.shares.min() < 1:
            student = student * self.shares[:, None]
            gap *= self.shares[:, None]
        return _sample_of_inputs(slice(None), gap, student, Hessian(student.T @ student, self.rows))

    def multiply(self, pair: Pair, reference: Matrix, quant: Matrix, outputs: Floats) -> None:
        teacher, student = np.split(outputs, 2)
        for rows in pair.slabs(0):
            np.matmul(self._teacher, reference(rows).T, out=teacher[:, rows])
            np.matmul(self._student, quant(rows).T, out=student[:, rows])


class Residual:
    """The residual stream just after a product with the reference weights was added to it.

    Each token counts by the inverse norm of the teacher's row, as the next normalisation will
    count it. `inputs` is overwritten; `gains` is what each token's product was multiplied by.
    """

    def __init__(self, inputs: Floats, gains: Floats, stream: Floats) -> None:
        self._teacher, self._student = np.split(stream, 2)
        norms = np.sqrt(np.vecdot(self._teacher, self._teacher))
        self.shares: Floats = np.reciprocal(np.where(norms > 0, norms, np.float32(1)))
        inputs *= (gains * self.shares)[:, None]
        self._inputs, self.rows = inputs, len(inputs)

    def sample(self, expert: int) -> Sample:
        inputs, drift = self._inputs, self._teacher - self._student
        drift *= self.shares[:, None]
        hessian = Hessian(inputs.T @ inputs, self.rows)
        return Sample(slice(None), inputs, hessian, lambda rows, _: drift[:, rows].T @ inputs)

    def apply(self, change: Floats) -> None:
        """Make the student's rows what they would be, had the weights been changed by this."""
        shift = self._inputs @ change.T
        shift /= self.shares[:, None]
        self._student += shift


class Routing:
    """The input of stacks of experts, (tokens, 1 or slots, inputs), the teacher's tokens first.

    `choices` (tokens, slots) names the expert in each slot, and `mixing` is the router's weight
    for it, by which the slot's squared error counts. A row of the output is one slot of one token.
    """

    def __init__(
        self, inputs: Floats, choices: NDArray[np.int32], mixing: Floats | None, own_channels: bool
    ) -> None:
        self._own_channels = own_channels
        self._teacher, self._student = np.split(inputs, 2)
        self._teacher_choices, self._student_choices = np.split(choices, 2)
        self.rows = self._student_choices.size
        self._shares = _taming(inputs).repeat(choices.shape[1])
        if mixing is not None:
            weights = np.abs(np.split(mixing.ravel(), 2)[1])
            self._shares *= np.sqrt(weights / (weights.mean() or 1))

    def coverage(self, experts: int) -> Coverage:
        counts = np.bincount(self._student_choices.ravel(), minlength=experts)
        return Coverage(
            experts=experts,
            never_routed=int((counts == 0).sum()),
            mostly_prior=int((counts < PRIOR_TOKENS).sum()),
            fewest_tokens=int(counts.min()),
            median_tokens=float(np.median(counts)),
        )

    def sample(self, expert: int) -> Sample:
        places, student = _routed(self._student, self._student_choices, expert)
        theirs, teacher_inputs = _routed(self._teacher, self._teacher_choices, expert)
        agreed, among_theirs = self._agreement(places, theirs)
        # Where the teacher went elsewhere, there is no drift to see.
        gap = np.zeros_like(student)
        gap[agreed] = teacher_inputs[among_theirs] - student[agreed]
        for rows in (gap, student):
            rows *= self._shares[places, None]
        hessian = Hessian(student.T @ student, len(student) + PRIOR_TOKENS, self._prior)
        return _sample_of_inputs(places, gap, student, hessian)

    def multiply(
        self, expert: int, reference: Floats, quant: Floats, fading: Floats, outputs: Floats
    ) -> tuple[float, float]:
        """Fill one expert's rows of `outputs`, and return its squared error and signal."""
        places, inputs = _routed(self._student, self._student_choices, expert)
        theirs, teacher_inputs = _routed(self._teacher, self._teacher_choices, expert)
        agreed, among_theirs = self._agreement(places, theirs)
        outputs[theirs] = teacher = teacher_inputs @ reference.T
        student = inputs @ quant.T
        wanted = np.empty_like(student)
        wanted[agreed], wanted[~agreed] = teacher[among_theirs], inputs[~agreed] @ reference.T
        measured = measure_and_fade(wanted, student, self._shares[places], fading[places])
        outputs[self.rows + places] = student
        return measured

    def _agreement(
        self, places: NDArray[np.intp], theirs: NDArray[np.intp]
    ) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """Which of the student's rows have a token that the teacher's have too, and where."""
        slots = self._student_choices.shape[1]
        agreed = np.isin(places // slots, theirs // slots)
        return agreed, np.searchsorted(theirs // slots, places[agreed] // slots)

    @cached_property
    def _prior(self) -> Floats:
        tokens, _, width = self._student.shape
        if not self._own_channels:
            pooled = self._student[:, 0]
            return (pooled.T @ pooled) * np.float32(PRIOR_TOKENS / tokens)
        # Each expert has channels of its own, so only their usual magnitude carries over.
        usual = np.median(np.vecdot(self._student, self._student)) / width
        return np.eye(width, dtype=np.float32) * np.float32(PRIOR_TOKENS * usual)


def _routed(
    inputs: Floats, choices: NDArray[np.int32], expert: int
) -> tuple[NDArray[np.intp], Floats]:
    """The output rows that an expert computes, and their inputs."""
    tokens, slots = np.nonzero(choices == expert)
    return tokens * choices.shape[1] + slots, inputs[tokens, slots % inputs.shape[1]]
