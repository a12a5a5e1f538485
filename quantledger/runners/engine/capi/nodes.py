"""The tensors of a running graph, read through our own copy of ggml's struct."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import F16, F32, type_id
from quantledger.runners.engine.capi.library import bind, llama
from quantledger.runners.engine.capi.quantizing import dequantize

_DTYPES = {F32: np.float32, F16: np.float16, type_id("I32"): np.int32, type_id("I64"): np.int64}
_COMPUTED = 16  # the tensor flag that unused branches of a graph lack

_op_name = cache(bind("op_name", c_char_p, c_int))
_span = bind("nbytes", c_size_t, c_void_p)
_is_contiguous = bind("is_contiguous", c_bool, c_void_p)
_is_host = bind("backend_buffer_is_host", c_bool, c_void_p)
_tensor_get = bind("backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_tensor_set = bind("backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)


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
    arena = bind("init", c_void_p, _Arena)(_Arena(1 << 16, None, False))
    matrix = bind("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
    weight, inputs = matrix(arena, F16, 8, 3), matrix(arena, F32, 8, 5)
    product = bind("mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)(arena, weight, inputs)
    view = bind("transpose", c_void_p, c_void_p, c_void_p)(arena, product)
    bind("build_forward_expand", None, c_void_p, c_void_p)(
        bind("new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)(arena, 8, False), view
    )
    tensor = _Tensor.from_address(product)
    agrees = (
        bind("get_name", c_void_p, c_void_p)(product) == product + _Tensor.name.offset
        and bind("get_data", c_void_p, c_void_p)(product) == tensor.data
        and (tensor.ne[:], tensor.nb[:2]) == ([3, 5, 1, 1], [4, 12])
        and tensor.src[:3] == [weight, inputs, None]
        and (Node(product).op, Node(product).is_computed) == ("MUL_MAT", True)
        and _Tensor.from_address(weight).type == F16
        and _Tensor.from_address(view).view_src == product
    )
    bind("free", None, c_void_p)(arena)
    if not agrees:
        raise BadInput(
            f"llama-cpp-python {llama.__version__} lays out its tensors in a way that this "
            "version of quantledger cannot read. Install llama-cpp-python 0.3.38."
        )


_check_tensor_layout()
