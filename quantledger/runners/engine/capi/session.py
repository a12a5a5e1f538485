"""A context: the cache of a model's sequences, and the calls that fill it."""

from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantledger.runners.engine.capi.library import Floats, Handle, Tokens, attempt, llama
from quantledger.runners.engine.capi.nodes import Node
from quantledger.runners.engine.capi.weights import Weights


@llama.ggml_abort_callback  # type: ignore[untyped-decorator]
def _always_abort(_: object) -> bool:
    return True


def _free(_: Weights, context: Any) -> None:
    """The finalizer holds the weights, or a collection of both could free those first."""
    llama.llama_free(context)


class Session(Handle):
    """A llama_context. `callback(node, asking)` sees each node before and after it is computed."""

    def __init__(
        self,
        weights: Weights,
        *,
        cells: int,
        batch: int,
        sequences: int,
        outputs: int,
        threads: int,
        flash_attention: bool,
        callback: Callable[[Node, bool], bool] | None,
    ) -> None:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = cells, batch, batch
        params.n_seq_max, params.n_outputs_max = sequences, outputs
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = False
        params.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash_attention
            else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        if callback:
            params.cb_eval = llama.ggml_backend_sched_eval_callback(
                lambda address, asking, _: callback(Node(address), asking)
            )
        address = attempt(llama.llama_init_from_model, weights.pointer, params)
        super().__init__(address, partial(_free, weights))
        self._params = params  # the engine holds a pointer to its callback
        self._vocabulary_size = weights.vocabulary_size
        self.predicts: bool = (
            llama.llama_get_causal_attn(address)
            and bool(llama.llama_get_memory(address))
            and not llama.llama_model_has_encoder(weights.pointer)
        )
        """Whether its logits are of the next token, and come from the earlier ones alone."""

    def forget(self, sequence: int = -1, keep: int = 0) -> int:
        """Drop one sequence from the cache, or all, but for `keep` tokens. Return how many stay.

        A recurrent state cannot be cut, and a sliding window may have moved past the start.
        """
        memory = llama.llama_get_memory(self.pointer)
        whole = keep and llama.llama_memory_seq_pos_min(memory, sequence) == 0
        if whole and llama.llama_memory_seq_rm(memory, sequence, keep, -1):
            return keep
        llama.llama_memory_seq_rm(memory, sequence, -1, -1)
        return 0

    def abort(self) -> None:
        """From the callback: end the running decode, on the back ends that can."""
        llama.llama_set_abort_callback(self.pointer, _always_abort, c_void_p())

    def decode(
        self, tokens: Tokens, positions: Tokens, sequences: Tokens, wanted: NDArray[np.bool_]
    ) -> Floats:
        """The logits of the wanted tokens, as a view that is valid until the next call."""
        context = self.pointer
        ids, places, owners = (np.array(each, np.int32) for each in (tokens, positions, sequences))
        ones, flags = np.ones_like(ids), wanted.astype(np.int8)
        owner_lists = owners.ctypes.data + owners.itemsize * np.arange(ids.size, dtype=np.uintp)
        batch = llama.llama_batch(n_tokens=ids.size)
        arrays: dict[str, NDArray[Any]] = {"token": ids, "pos": places, "logits": flags}
        arrays.update(n_seq_id=ones, seq_id=owner_lists)
        for field, array in arrays.items():
            setattr(batch, field, array.ctypes.data_as(type(getattr(batch, field))))
        llama.llama_set_abort_callback(context, llama.ggml_abort_callback(), c_void_p())
        attempt(llama.llama_decode, context, batch, ok=lambda status: status == 0)
        shape = (int(flags.sum()), self._vocabulary_size)
        logits = llama.llama_get_logits(context)  # also waits for a GPU to finish
        return np.ctypeslib.as_array(logits, shape) if shape[0] else np.empty(shape, np.float32)
