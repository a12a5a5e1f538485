"""Turns what the two streams hold at one weight into the solver's problems."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from quantledger.formats.gguf_data import tensor_bytes
from quantledger.formats.gguf_header import TensorInfo
from quantledger.kernels.grids import Floats
from quantledger.kernels.packing import Bytes
from quantledger.kernels.solver import Hessian, Problem, inner
from quantledger.runners.engine import dequantize
from quantledger.stages.healing.metrics import Coverage
from quantledger.stages.healing.pairing import Pair

PRIOR_TOKENS = 256
SLAB = 1 << 26
"""The most weights in one solve. Only an output head is likely to be cut."""


@dataclass(frozen=True)
class Fit:
    """One tensor's problems by its rows, made one at a time, and ‖E‖² and the teacher's square."""

    problems: Iterator[tuple[slice, Problem]]
    drift: float
    signal: float
    measured_at: Literal["output", "residual"] = "output"
    coverage: Coverage | None = None


def packed_rows(tensor: TensorInfo) -> Bytes:
    return tensor_bytes(tensor).reshape(int(np.prod(tensor.shape[1:])), -1)


def values(tensor: TensorInfo, rows: slice | NDArray[np.int32]) -> Floats:
    return dequantize(tensor.type_id, packed_rows(tensor)[rows])


def slabs(pair: Pair) -> list[slice]:
    step = SLAB // pair.inputs
    return [slice(start, start + step) for start in range(0, pair.outputs, step)]


def expert_rows(pair: Pair, expert: int) -> slice:
    return slice(expert * pair.outputs, (expert + 1) * pair.outputs)


def _squared_distance(first: Floats, second: Floats) -> float:
    # A few rows at a time, so that the differences never leave the cache.
    step = max(1, (1 << 16) // first.shape[1])
    gaps = (first[at : at + step] - second[at : at + step] for at in range(0, len(first), step))
    return sum(inner(gap, gap) for gap in gaps)


def _by_slab(
    pair: Pair, hessian: Hessian, pull: Callable[[slice, Floats], Floats]
) -> Iterator[tuple[slice, Problem]]:
    for rows in slabs(pair):
        weights = values(pair.reference, rows)
        yield rows, Problem(hessian, weights, pull(rows, weights))


class SharedInput:
    """What all the weights that read one input need of it, measured once."""

    def __init__(self, teacher: Floats, student: Floats) -> None:
        self._hessian = Hessian(student.T @ student, len(student))
        # E = (teacher - student) · Wᵀ, so this one square matrix gives every weight's pull.
        self._cross = (teacher - student).T @ student

    def fit(self, pair: Pair, teacher_output: Floats, student_output: Floats) -> Fit:
        return Fit(
            _by_slab(pair, self._hessian, lambda _, weights: weights @ self._cross),
            _squared_distance(teacher_output, student_output),
            inner(teacher_output, teacher_output),
        )


class Residual:
    """The residual stream just after a weight's product was added to it.

    Each token counts by the inverse norm of the teacher's row, as the next normalisation will
    count it. `inputs` is overwritten; `gains` is what each token's product was multiplied by.
    """

    def __init__(self, inputs: Floats, gains: Floats, teacher: Floats, student: Floats) -> None:
        norms = np.sqrt(np.vecdot(teacher, teacher))[:, None]
        self._norms = np.where(norms > 0, norms, np.float32(1))
        inputs *= gains[:, None] / self._norms
        self._inputs, self._student = inputs, student
        self._drift = teacher - student
        self._drift /= self._norms

    def fit(self, pair: Pair) -> Fit:
        inputs, drift = self._inputs, self._drift
        hessian = Hessian(inputs.T @ inputs, len(inputs))
        problems = _by_slab(pair, hessian, lambda rows, _: drift[:, rows].T @ inputs)
        return Fit(problems, inner(drift, drift), len(drift), "residual")

    def student_after(self, change: Floats) -> Floats:
        """The student's rows, had the weights been changed by `change`."""
        rows = np.matmul(self._inputs, change.T, out=self._drift)
        rows *= self._norms
        rows += self._student
        return rows


class Routing:
    """Both streams at a stack of experts, teacher's tokens first.

    `inputs` is (tokens, 1 or slots, inputs), `outputs` (tokens, slots, outputs), and `choices`
    (tokens, slots) names the expert in each slot.
    """

    def __init__(self, inputs: Floats, outputs: Floats, choices: NDArray[np.int32]) -> None:
        self._inputs = np.split(inputs, 2)[1]
        self._teacher_outputs, self._student_outputs = np.split(outputs, 2)
        self._teacher_choices, self._student_choices = np.split(choices, 2)

    def fit(self, pair: Pair) -> Fit:
        counts = np.bincount(self._student_choices.ravel(), minlength=pair.experts)
        drift = signal = 0.0
        for expert in range(pair.experts):
            teacher, student = self._outputs(expert)
            drift += _squared_distance(teacher, student)
            signal += inner(teacher, teacher)
        coverage = Coverage(
            experts=pair.experts,
            never_routed=int((counts == 0).sum()),
            mostly_prior=int((counts < PRIOR_TOKENS).sum()),
            fewest_tokens=int(counts.min()),
            median_tokens=float(np.median(counts)),
        )
        return Fit(self._problems(pair), drift, signal, coverage=coverage)

    def student_outputs(self, pair: Pair, packed: Bytes) -> Floats:
        outputs = np.empty_like(self._student_outputs)
        for expert in range(pair.experts):
            weights = dequantize(pair.quant.type_id, packed[expert_rows(pair, expert)])
            outputs[self._student_choices == expert] = self._expert_inputs(expert) @ weights.T
        return outputs

    def _problems(self, pair: Pair) -> Iterator[tuple[slice, Problem]]:
        for expert in range(pair.experts):
            inputs, rows = self._expert_inputs(expert), expert_rows(pair, expert)
            teacher, student = self._outputs(expert)
            hessian = Hessian(inputs.T @ inputs, len(inputs) + PRIOR_TOKENS, self._prior)
            yield (
                rows,
                Problem(hessian, values(pair.reference, rows), (teacher - student).T @ inputs),
            )

    def _expert_inputs(self, expert: int) -> Floats:
        tokens, slots = np.nonzero(self._student_choices == expert)
        inputs: Floats = self._inputs[tokens, slots % self._inputs.shape[1]]
        return inputs

    def _outputs(self, expert: int) -> tuple[Floats, Floats]:
        """For the student's tokens. Where the teacher went elsewhere, there is no drift to see."""
        tokens, slots = np.nonzero(self._student_choices == expert)
        student = self._student_outputs[tokens, slots]
        agreed, teacher_slots = np.nonzero(self._teacher_choices[tokens] == expert)
        teacher = student.copy()
        teacher[agreed] = self._teacher_outputs[tokens[agreed], teacher_slots]
        return teacher, student

    @cached_property
    def _prior(self) -> Floats:
        tokens, slots, width = self._inputs.shape
        if slots == 1:
            pooled = self._inputs[:, 0]
            return (pooled.T @ pooled) * np.float32(PRIOR_TOKENS / tokens)
        # Each expert has channels of its own, so only their usual magnitude carries over.
        usual = np.median(np.vecdot(self._inputs, self._inputs)) / width
        return np.eye(width, dtype=np.float32) * np.float32(PRIOR_TOKENS * usual)
