"""Loads the libraries, listens to their log, and turns a failed call into an exception."""

import ctypes
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput, StageFailed

try:
    import llama_cpp
    from llama_cpp._ggml import libggml
except ImportError as error:
    raise BadInput(
        "This needs the embedded engine, llama-cpp-python, which is not installed.\n"
        '  Run: python -m pip install "quantledger[engine]"\n'
        "  `quantledger doctor` shows what else is missing."
    ) from error

llama = llama_cpp
Floats = NDArray[np.float32]
Tokens = NDArray[np.int32]

_LOG_ERROR = 4
_listeners: list[Callable[[str], None]] = []
_errors: list[str] = []


class EngineError(StageFailed):
    """The engine refused a call. The text is its own reason."""


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """One of ggml's functions, which llama-cpp-python does not declare."""
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", libggml))


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace")
    if level == _LOG_ERROR:
        _errors.append(line)
    for listener in _listeners:
        listener(line)


llama.llama_log_set(_log, c_void_p())


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def attempt(function: Any, *arguments: object, ok: Callable[[Any], bool] = bool) -> Any:
    _errors.clear()
    result = function(*arguments)
    if not ok(result):
        # Each line starts with the name of a C function, and the later ones only repeat the first.
        reasons = [re.sub(r"^\w+: ", "", line).strip() for line in _errors]
        raise EngineError("; ".join(reasons[:2]) or f"{function.__name__} returned {result}")
    return result


class Handle:
    """Frees what it points to once: on `close`, or when nothing refers to it."""

    def __init__(self, address: Any, free: Callable[[Any], None]) -> None:
        self._address = address
        self.close = weakref.finalize(self, free, address)

    @property
    def pointer(self) -> Any:
        if not self.close.alive:
            raise ValueError("this model or context is closed")
        return c_void_p(self._address)
