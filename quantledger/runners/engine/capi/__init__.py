"""The only package that touches llama.cpp's C API. No raw pointer is usable outside it.

The engine reports failure by a null pointer or a status, and gives the reason only in its log.
Here that becomes `EngineError`. Arguments on which it would abort the process are refused first.
"""

from quantledger.runners.engine.capi.devices import describe, gpu_memory
from quantledger.runners.engine.capi.library import EngineError, Floats, Tokens
from quantledger.runners.engine.capi.nodes import Node
from quantledger.runners.engine.capi.quantizing import (
    dequantize,
    needs_importance,
    quantize_chunk,
    quantize_model,
)
from quantledger.runners.engine.capi.session import Session
from quantledger.runners.engine.capi.weights import Weights

__all__ = [
    "EngineError",
    "Floats",
    "Node",
    "Session",
    "Tokens",
    "Weights",
    "dequantize",
    "describe",
    "gpu_memory",
    "needs_importance",
    "quantize_chunk",
    "quantize_model",
]
