"""A model's output head, which turns final hidden states back into logits."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from quantledger.formats.gguf_header import TensorInfo, read_header, read_tensors
from quantledger.schemas.base import Model

Floats = NDArray[np.float32]

TOKENS_PER_BLOCK = 2048
_EXPANDED_BYTES = 1 << 29


class HeadShape(Model):
    """logits = cap·tanh((states·weightsᵀ + bias)·scale / cap), or that without the cap."""

    type_id: int
    vocabulary: int
    width: int
    has_bias: bool
    scale: float
    cap: float | None


class Head:
    """`packed(rows)` gives rows of the weights in the model's own type."""

    def __init__(
        self,
        packed: Callable[[slice], NDArray[np.uint8]],
        bias: Floats | None,
        shape: HeadShape,
        threads: int,
    ) -> None:
        self.packed, self.bias, self.shape = packed, bias, shape
        count = -(-shape.vocabulary // TOKENS_PER_BLOCK)
        edges = [shape.vocabulary * number // count for number in range(count + 1)]
        self.blocks = [slice(start, stop) for start, stop in pairwise(edges)]
        self._threads = threads
        self._blas = ThreadpoolController()
        self._expanded: dict[int, Floats] = {}
        self._logits = np.empty((0, shape.vocabulary), np.float32)

    def logits(self, states: Floats, blocks: Sequence[slice] | None = None) -> Floats:
        """Valid until the next call. Given some of `self.blocks`, it fills only their columns."""
        if len(self._logits) < len(states):
            self._logits = np.empty((len(states), self.shape.vocabulary), np.float32)
        logits = self._logits[: len(states)]

        def fill(tokens: slice) -> None:
            block = np.matmul(states, self._weights(tokens).T, out=logits[:, tokens])
            if self.bias is not None:
                block += self.bias[tokens]
            if self.shape.scale != 1:
                block *= self.shape.scale
            if self.shape.cap:
                block[:] = self.shape.cap * np.tanh(block / self.shape.cap)

        # BLAS's own threads would spin against the engine's, and round by their number.
        with self._blas.limit(limits=1, user_api="blas"), ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(fill, blocks or self.blocks))
        return logits

    def _weights(self, tokens: slice) -> Floats:
        weights = self._expanded.get(tokens.start)
        if weights is None:
            weights = _dequantize(self.shape.type_id, self.packed(tokens))
            weights = weights.reshape(-1, self.shape.width)
            if 4 * tokens.stop * self.shape.width <= _EXPANDED_BYTES:
                self._expanded[tokens.start] = weights
        return weights


def possible_heads(model: Path, threads: int) -> Iterator[Head]:
    """The heads that a file may mean. Only the engine's own logits can tell which, if any."""
    tensors, metadata = read_tensors(model), read_header(model).metadata
    weights = tensors.get("output.weight") or tensors.get("token_embd.weight")
    if weights is None:
        return
    width, vocabulary = weights.shape[:2]
    packed = _bytes(weights).reshape(vocabulary, -1)
    bias = None
    if stored_bias := tensors.get("output.bias"):
        bias = _dequantize(stored_bias.type_id, _bytes(stored_bias))
    architecture = metadata["general.architecture"]
    scale = metadata.get(f"{architecture}.logit_scale") or 1.0
    # Granite divides by its logit scale, and Command R multiplies.
    for factor in dict.fromkeys([1 / scale, scale]):
        shape = HeadShape(
            type_id=weights.type_id,
            vocabulary=vocabulary,
            width=width,
            has_bias=bias is not None,
            scale=factor,
            cap=metadata.get(f"{architecture}.final_logit_softcapping"),
        )
        yield Head(packed.__getitem__, bias, shape, threads)


def _dequantize(type_id: int, packed: NDArray[np.uint8]) -> Floats:
    from quantledger.runners.engine import dequantize  # full logits are read without the engine

    return dequantize(type_id, packed)


def _bytes(tensor: TensorInfo) -> NDArray[np.uint8]:
    from quantledger.formats.gguf_data import tensor_bytes  # scoring need not load gguf

    return tensor_bytes(tensor)


def _to_half(states: Floats) -> Floats:
    return states.astype(np.float16).astype(np.float32)


def _to_brain_float(states: Floats) -> Floats:
    bits = states.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype(np.uint32).view(np.float32)


def _to_bytes(states: Floats, block: int, round_step: Callable[[Floats], Floats]) -> Floats:
    if states.shape[1] % block:
        return states
    blocks = states.reshape(-1, block)
    largest = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(1e-30))
    rounded: Floats = np.rint(blocks * (127 / largest)) * round_step(largest / 127)
    return rounded.reshape(states.shape)


ROUNDINGS: tuple[Callable[[Floats], Floats], ...] = (
    np.asarray,
    _to_half,
    _to_brain_float,
    lambda states: _to_bytes(states, 32, _to_half),
    lambda states: _to_bytes(states, 256, np.asarray),
)
"""What a back end may do to the states before it multiplies: F32, F16, BF16, Q8_0 or Q8_K."""
