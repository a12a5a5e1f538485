"""The embedded engine: llama.cpp, through llama-cpp-python. Only `capi` touches its C API."""

from quantledger.runners.engine.capi import Node, dequantize, describe, quantize_chunk
from quantledger.runners.engine.model import Context, Model
from quantledger.runners.engine.tap import Finished, Tap
from quantledger.runners.engine.tokenizer import Tokenizer

__all__ = [
    "Context",
    "Finished",
    "Model",
    "Node",
    "Tap",
    "Tokenizer",
    "dequantize",
    "describe",
    "quantize_chunk",
]
