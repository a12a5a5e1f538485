"""The embedded engine: llama.cpp, through llama-cpp-python. Only `capi` touches its C API."""

from quantledger.runners.engine.capi import Node, dequantize, describe, quantize_chunk
from quantledger.runners.engine.model import MAX_SEQUENCES, Context, Model
from quantledger.runners.engine.tap import Finished, Tap
from quantledger.runners.engine.tokenizer import Tokenizer

__all__ = [
    "MAX_SEQUENCES",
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
