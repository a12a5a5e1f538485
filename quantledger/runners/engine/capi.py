"""The only module that touches llama.cpp's C API. No raw pointer is usable outside it.

The engine reports failure by a null pointer or a status, and gives the reason only in its log.
Here that becomes `EngineError`. Arguments on which it would abort the process are refused first.
"""

import ctypes
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput, StageFailed
from quantledger.schemas.engine import EngineBuild

try:
    import llama_cpp as llama
    from llama_cpp._ggml import libggml
except ImportError as error:
    raise BadInput(
        "This needs the embedded engine, llama-cpp-python, which is not installed.\n"
        '  From a checkout of quantledger: pip install ".[engine]"'
    ) from error

Floats = NDArray[np.float32]
Tokens = NDArray[np.int32]


class EngineError(StageFailed):
    """The engine refused a call. The text is its own reason."""


class _Tensor(ctypes.Structure):
    """struct ggml_tensor. `_check_tensor_layout` proves it against the loaded library."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
    )


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", libggml))


_op_name = cache(_bind("op_name", c_char_p, c_int))
_span = _bind("nbytes", c_size_t, c_void_p)
_is_contiguous = _bind("is_contiguous", c_bool, c_void_p)
_is_host = _bind("backend_buffer_is_host", c_bool, c_void_p)
_tensor_get = _bind("backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_tensor_set = _bind("backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
_traits = _bind("get_type_traits", ctypes.POINTER(_TypeTraits), c_int)
_quantize = _bind("quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p)
needs_importance: Callable[[int], bool] = _bind("quantize_requires_imatrix", c_bool, c_int)

_F32 = 0
_DTYPES = {_F32: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}
_COMPUTED = 16  # the tensor flag that unused branches of a graph lack
_CPU_DEVICE, _GPU_DEVICES = 0, (1, 2)
_LOG_ERROR = 4
_NO_DEVICES = (c_void_p * 1)()
_errors: list[str] = []
_listeners: list[Callable[[str], None]] = []


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace")
    if level == _LOG_ERROR:
        _errors.append(line)
    for listener in _listeners:
        listener(line)


def _attempt(function: Any, *arguments: object, ok: Callable[[Any], bool] = bool) -> Any:
    _errors.clear()
    result = function(*arguments)
    if not ok(result):
        # Each line starts with the name of a C function, and the later ones only repeat the first.
        reasons = [re.sub(r"^\w+: ", "", line).strip() for line in _errors]
        raise EngineError("; ".join(reasons[:2]) or f"{function.__name__} returned {result}")
    return result


class Node:
    """A tensor of the graph that is running. It and its arrays are valid during one callback."""

    __slots__ = ("_tensor", "address")

    def __init__(self, address: int) -> None:
        self.address = address
        """Tells tensors apart within one run of a graph."""
        self._tensor = _Tensor.from_address(address)

    @property
    def name(self) -> str:
        name: str = self._tensor.name.decode(errors="replace")
        # The copy of a tensor on another device is called DEVICE#name#number.
        return name.split("#")[1] if "#" in name else name

    @property
    def op(self) -> str:
        """As ggml names it: MUL_MAT, MUL_MAT_ID, ADD... and NONE for a weight or an input."""
        return str(_op_name(self._tensor.op), "ascii")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `read()`: always four axes, in numpy's order, so a row is the last one."""
        return tuple(self._tensor.ne[::-1])

    @property
    def sources(self) -> "list[Node]":
        return [Node(address) for address in self._tensor.src[:] if address]

    @property
    def is_computed(self) -> bool:
        return bool(self._tensor.flags & _COMPUTED)

    @is_computed.setter
    def is_computed(self, computed: bool) -> None:
        """A tap that will fill a wanted node itself clears this when asked, to save the work."""
        self._tensor.flags = self._tensor.flags & ~_COMPUTED | (_COMPUTED if computed else 0)

    def read(self) -> NDArray[Any]:
        """The values, read-only, with quantized types as float32. Copy what you keep."""
        tensor, raw = self._tensor, self._bytes()
        values: NDArray[Any]
        if tensor.type in _DTYPES:
            values = np.ndarray(self.shape, _DTYPES[tensor.type], raw, strides=tensor.nb[::-1])
        else:
            self._require_contiguous()
            values = dequantize(tensor.type, raw).reshape(self.shape)
        values.flags.writeable = False
        return values

    @contextmanager
    def rewriting(self) -> Iterator[NDArray[Any]]:
        """The values as (rows, width), to change in place. Later nodes see the changes."""
        self._require_contiguous()
        raw = self._bytes()
        yield raw.view(_DTYPES[self._tensor.type]).reshape(-1, self.shape[-1])
        if raw.size and raw.flags.owndata:
            _tensor_set(self.address, raw.ctypes.data, 0, raw.size)

    def _bytes(self) -> NDArray[np.uint8]:
        """A view of the host's memory, or a copy of a device's."""
        tensor, size = self._tensor, _span(self.address)
        buffer = (_Tensor.from_address(tensor.view_src) if tensor.view_src else tensor).buffer
        if size and _is_host(buffer):
            return np.frombuffer((ctypes.c_uint8 * size).from_address(tensor.data), np.uint8)
        raw = np.empty(size, np.uint8)
        if size:
            _tensor_get(self.address, raw.ctypes.data, 0, size)
        return raw

    def _require_contiguous(self) -> None:
        if not _is_contiguous(self.address):
            raise ValueError(f"{self.name} is not contiguous")


def _check_tensor_layout() -> None:
    """Build a small graph with ggml's own functions, and read it back through our struct."""
    arena = _bind("init", c_void_p, _Arena)(_Arena(1 << 16, None, False))
    matrix = _bind("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
    weight, inputs = matrix(arena, 1, 8, 3), matrix(arena, _F32, 8, 5)
    product = _bind("mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)(arena, weight, inputs)
    view = _bind("transpose", c_void_p, c_void_p, c_void_p)(arena, product)
    _bind("build_forward_expand", None, c_void_p, c_void_p)(
        _bind("new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)(arena, 8, False), view
    )
    tensor = _Tensor.from_address(product)
    agrees = (
        _bind("get_name", c_void_p, c_void_p)(product) == product + _Tensor.name.offset
        and _bind("get_data", c_void_p, c_void_p)(product) == tensor.data
        and (tensor.ne[:], tensor.nb[:2]) == ([3, 5, 1, 1], [4, 12])
        and tensor.src[:3] == [weight, inputs, None]
        and (Node(product).op, Node(product).is_computed) == ("MUL_MAT", True)
        and _Tensor.from_address(weight).type == 1
        and _Tensor.from_address(view).view_src == product
    )
    _bind("free", None, c_void_p)(arena)
    if not agrees:
        raise BadInput(
            f"llama-cpp-python {llama.__version__} lays out its tensors in a way that this "
            "version of quantledger cannot read. Install llama-cpp-python 0.3.38."
        )


llama.llama_log_set(_log, c_void_p())
_check_tensor_layout()


@cache
def _devices() -> list[tuple[int, int]]:
    """Each device's kind and address. The first call starts the back ends."""
    llama.llama_backend_init()
    count = _bind("backend_dev_count", c_size_t)()
    devices = map(_bind("backend_dev_get", c_void_p, c_size_t), range(count))
    return [(_bind("backend_dev_type", c_int, c_void_p)(device), device) for device in devices]


def describe() -> EngineBuild:
    registry = _bind("backend_dev_backend_reg", c_void_p, c_void_p)
    name = _bind("backend_reg_name", c_char_p, c_void_p)
    backends = {name(registry(at)).decode() for kind, at in _devices() if kind != _CPU_DEVICE}
    return EngineBuild(
        name="llama-cpp-python",
        version=llama.__version__,
        build_flags=llama.llama_print_system_info().decode().strip(" |"),
        backend="+".join([*sorted(backends), "CPU"]),
    )


def gpu_memory() -> int:
    """What the GPUs can hold, in bytes. Not what is free, which must never decide a result."""
    memory = _bind("backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
    free, total, found = c_size_t(), c_size_t(), 0
    for kind, device in _devices():
        if kind in _GPU_DEVICES:
            memory(device, ctypes.byref(free), ctypes.byref(total))
            found += total.value
    return found


def quantize_chunk(
    type_id: int, rows: NDArray[Any], importance: NDArray[Any] | None = None
) -> NDArray[np.uint8]:
    """ggml's own quantizer: (..., K) values and K importances to (..., bytes per row)."""
    traits, width = _traits(type_id).contents, rows.shape[-1]
    name = traits.name.decode()
    if not traits.block_length or width % traits.block_length:
        raise ValueError(f"rows of {width} are not whole blocks of {name}")
    if type_id != _F32 and not traits.to_float:
        raise ValueError(f"{name} is not a type for weights")
    if importance is None and needs_importance(type_id):
        raise ValueError(f"{name} needs an importance for each column")
    values = np.ascontiguousarray(rows, np.float32)
    weights = None if importance is None else np.array(importance, np.float32).reshape(width)
    packed = np.zeros(
        (*rows.shape[:-1], width // traits.block_length * traits.block_bytes), np.uint8
    )
    columns = None if weights is None else weights.ctypes.data
    count = values.size // width
    _quantize(type_id, values.ctypes.data, packed.ctypes.data, 0, count, width, columns)
    return packed


def dequantize(type_id: int, packed: NDArray[np.uint8]) -> Floats:
    """ggml's own dequantizer: (..., bytes per row) to (..., K)."""
    traits, raw = _traits(type_id).contents, np.ascontiguousarray(packed).view(np.uint8)
    if type_id == _F32:
        return raw.view(np.float32).copy()
    if not traits.to_float or raw.shape[-1] % traits.block_bytes:
        raise ValueError(f"{raw.shape[-1]} bytes are not a row of {traits.name.decode()} weights")
    width = raw.shape[-1] // traits.block_bytes * traits.block_length
    values = np.empty((*raw.shape[:-1], width), np.float32)
    traits.to_float(raw.ctypes.data, values.ctypes.data, values.size)
    return values


class _Handle:
    """Frees what it points to once: on `close`, or when nothing refers to it."""

    def __init__(self, address: Any, free: Callable[[Any], None]) -> None:
        self._address = address
        self.close = weakref.finalize(self, free, address)

    @property
    def _as_parameter_(self) -> Any:
        if not self.close.alive:
            raise ValueError("this model or context is closed")
        return c_void_p(self._address)


class Weights(_Handle):
    """A loaded llama_model. With `dry`, the engine checks its tensors but loads none."""

    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int = 0,
        repack: bool = False,
        vocabulary_only: bool = False,
        dry: bool = False,
    ) -> None:
        _devices()
        params = llama.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        if gpu_layers == 0:  # or the GPU would still pin host memory and take large batches
            params.devices = ctypes.addressof(_NO_DEVICES)
        params.use_extra_bufts, params.vocab_only, params.no_alloc = repack, vocabulary_only, dry
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE if dry else llama.LLAMA_LOAD_MODE_MMAP
        try:
            address = _attempt(llama.llama_model_load_from_file, os.fsencode(path), params)
        except EngineError as error:
            raise BadInput(f"The engine cannot load {path}: {error}") from None
        super().__init__(address, llama.llama_model_free)
        vocabulary = self._vocabulary
        self.size: int = llama.llama_model_size(address)
        self.trained_length: int = llama.llama_model_n_ctx_train(address)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(vocabulary)
        self.has_tokenizer: bool = llama.llama_vocab_type(vocabulary) != llama.LLAMA_VOCAB_TYPE_NONE
        adds_bos = llama.llama_vocab_get_add_bos(vocabulary)
        self.bos: int | None = llama.llama_vocab_bos(vocabulary) if adds_bos else None

    @property
    def _vocabulary(self) -> Any:
        return llama.llama_model_get_vocab(self._as_parameter_)

    def tokenize(self, text: bytes) -> Tokens:
        room = len(text) + 8
        while True:
            tokens = np.empty(room, np.int32)
            into = np.ctypeslib.as_ctypes(tokens)
            count = llama.llama_tokenize(self._vocabulary, text, len(text), into, room, False, True)
            if count >= 0:
                return tokens[:count].copy()
            room = -count

    def piece(self, token: int) -> bytes:
        size = -llama.llama_token_to_piece(
            self._vocabulary, token, (ctypes.c_char * 0)(), 0, 0, True
        )
        piece = ctypes.create_string_buffer(size)
        llama.llama_token_to_piece(self._vocabulary, token, piece, size, 0, True)
        return piece.raw

    def ends_turn(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self._vocabulary, token))

    def chat_prompt(self, message: bytes) -> bytes | None:
        template = llama.llama_model_chat_template(self._as_parameter_, None)
        if template is None:
            return None
        apply: Any = llama.llama_chat_apply_template
        chat = (llama.llama_chat_message * 1)(llama.llama_chat_message(b"user", message))
        size = apply(template, chat, 1, True, None, 0)
        if size < 0:
            return None
        prompt = ctypes.create_string_buffer(size + 1)
        apply(template, chat, 1, True, prompt, size + 1)
        return prompt.raw[:size]


@llama.ggml_abort_callback  # type: ignore[untyped-decorator]
def _always_abort(_: object) -> bool:
    return True


class Session(_Handle):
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
        address = _attempt(llama.llama_init_from_model, weights._as_parameter_, params)
        super().__init__(address, llama.llama_free)
        self._weights, self._params = weights, params  # the engine holds pointers into both

    def forget(self, sequence: int = -1, keep: int = 0) -> int:
        """Drop one sequence from the cache, or all, but for `keep` tokens. Return how many stay.

        A recurrent state cannot be cut, and a sliding window may have moved past the start.
        """
        memory = llama.llama_get_memory(self._as_parameter_)
        whole = keep and llama.llama_memory_seq_pos_min(memory, sequence) == 0
        if whole and llama.llama_memory_seq_rm(memory, sequence, keep, -1):
            return keep
        llama.llama_memory_seq_rm(memory, sequence, -1, -1)
        return 0

    def abort(self) -> None:
        """From the callback: end the running decode, on the back ends that can."""
        llama.llama_set_abort_callback(self._as_parameter_, _always_abort, c_void_p())

    def decode(
        self, tokens: Tokens, positions: Tokens, sequences: Tokens, wanted: NDArray[np.bool_]
    ) -> Floats:
        """The logits of the wanted tokens, as a view that is valid until the next call."""
        context = self._as_parameter_
        ids, places, owners = (np.array(each, np.int32) for each in (tokens, positions, sequences))
        ones, flags = np.ones_like(ids), wanted.astype(np.int8)
        owner_lists = owners.ctypes.data + owners.itemsize * np.arange(ids.size, dtype=np.uintp)
        batch = llama.llama_batch(n_tokens=ids.size)
        arrays: dict[str, NDArray[Any]] = {"token": ids, "pos": places, "logits": flags}
        arrays.update(n_seq_id=ones, seq_id=owner_lists)
        for field, array in arrays.items():
            setattr(batch, field, array.ctypes.data_as(type(getattr(batch, field))))
        llama.llama_set_abort_callback(context, llama.ggml_abort_callback(), c_void_p())
        _attempt(llama.llama_decode, context, batch, ok=lambda status: status == 0)
        shape = (int(flags.sum()), self._weights.vocabulary_size)
        logits = llama.llama_get_logits(context)  # also waits for a GPU to finish
        return np.ctypeslib.as_array(logits, shape) if shape[0] else np.empty(shape, np.float32)


def quantize_model(
    source: Path,
    target: Path | None,
    file_type: str,
    *,
    options: Mapping[str, int | bool],
    overrides: Sequence[tuple[str, int]],
    importance: Mapping[str, Floats],
    counts: Mapping[str, int],
    listener: Callable[[str], None],
) -> None:
    """llama_model_quantize; without a target, a dry run. `listener` is given its log.

    `options` are fields of llama_model_quantize_params, and `counts` is integer metadata to add.
    """
    params = llama.llama_model_quantize_default_params()
    family = "ALL" if file_type == "F32" else "MOSTLY"
    params.ftype = getattr(llama, f"LLAMA_FTYPE_{family}_{file_type}")
    params.dry_run = target is None
    for field, value in options.items():
        setattr(params, field, value)

    def terminated(struct: Any, rows: Sequence[tuple[object, ...]]) -> Any:
        return (struct * (len(rows) + 1))(*rows) if rows else None

    columns = {name: np.array(values, np.float32).ravel() for name, values in importance.items()}
    params.imatrix = terminated(
        llama.llama_model_imatrix_data,
        [(name.encode(), np.ctypeslib.as_ctypes(v), v.size) for name, v in columns.items()],
    )
    params.tt_overrides = terminated(
        llama.llama_model_tensor_override, [(text.encode(), to) for text, to in overrides]
    )
    params.kv_overrides = terminated(
        llama.llama_model_kv_override,
        [(llama.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode(), (n,)) for key, n in counts.items()],
    )
    paths = os.fsencode(source), os.fsencode(target or "")
    _listeners.append(listener)
    try:
        _attempt(
            llama.llama_model_quantize, *paths, ctypes.byref(params), ok=lambda status: status == 0
        )
    finally:
        _listeners.pop()
