"""Summing the squares of what each weight is multiplied by."""

from collections.abc import Callable, Set

import numpy as np
from scipy.sparse import csr_array

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.imatrix import Activations
from quantledger.runners.engine.capi import Node, Tokens
from quantledger.runners.engine.model import Model
from quantledger.runners.engine.tap import Finished


def collect_activations(
    model: Model, windows: Tokens, weights: Set[str], progress: Callable[[float, float], None]
) -> dict[str, Activations]:
    count, length = windows.shape
    tap = _Collector(weights)
    # The last layer computes only the rows whose logits are wanted, so all are. The tap then ends
    # the run before the logits, and the memory that is set aside for them is never touched.
    every_row = np.ones((1, length), bool)
    with model.context(tokens=length, outputs=length, tap=tap) as context:
        for tap.window in range(count):
            context.run_together(windows[tap.window, None], every_row)
            progress(tap.window + 1, count)
    if not tap.totals:
        raise BadInput(f"{model.path} multiplies by no weight that an importance matrix can cover")
    return tap.totals


class _Collector:
    def __init__(self, weights: Set[str]) -> None:
        self.totals: dict[str, Activations] = {}
        self.window = 0
        self._weights = weights
        self._latest: tuple[object, Activations] | None = None

    def wants(self, node: Node) -> bool:
        if node.op in ("MUL_MAT", "MUL_MAT_ID"):
            return node.sources[0].name in self._weights
        return node.name == "result_norm" and "output.weight" not in self._weights

    def visit(self, node: Node) -> None:
        if not node.op.startswith("MUL_MAT"):
            raise Finished
        weight, *operands = node.sources
        # Query, key and value share their input, as do gate and up.
        key = (self.window, weight.shape[:2], [operand.address for operand in operands])
        if self._latest is None or self._latest[0] != key:
            measure = _routed if node.op == "MUL_MAT_ID" else _dense
            self._latest = key, measure(weight, *operands)
        seen = self._latest[1]
        if not np.isfinite(seen.squares).all():
            raise StageFailed(
                f"The input of {weight.name} is not finite in calibration window {self.window + 1}"
            )
        total = self.totals.setdefault(
            weight.name, Activations(np.zeros(seen.squares.shape), np.zeros(seen.counts.shape))
        )
        total.squares += seen.squares
        total.counts += seen.counts


def _dense(weight: Node, inputs: Node) -> Activations:
    """A stack of matrices, one per attention head, has its sums side by side under one count."""
    matrices, columns = weight.shape[1], weight.shape[3]
    rows = inputs.read().reshape(inputs.shape[0], matrices, -1, columns)
    squares = np.einsum("bmrk,bmrk->mk", rows, rows, dtype=np.float32)
    return Activations(squares.reshape(1, -1), np.full((1, 1), rows.size / squares.size))


def _routed(weight: Node, inputs: Node, routes: Node) -> Activations:
    """`inputs` has a row per token, or one per token and chosen expert."""
    experts, chosen = weight.shape[1], routes.read().ravel()
    squares = np.square(inputs.read()).reshape(-1, weight.shape[3])
    row_of_choice = np.arange(chosen.size) // (chosen.size // len(squares))
    routing = csr_array(
        (np.ones(chosen.size, np.float32), (chosen, row_of_choice)), (experts, len(squares))
    )
    counts = np.bincount(chosen, minlength=experts).astype(np.float64)
    return Activations(routing @ squares, counts[:, None])
