"""A tiny model whose greedy output is plain letters. Servers refuse or drop broken UTF-8."""

import numpy as np

from quantledger.formats.gguf_header import read_tensors
from tests.tiny_models import write_tiny_model


def write_ascii_model(path, architecture="llama", **settings):
    write_tiny_model(path, architecture, tied=False, **settings)
    head = read_tensors(path)["output.weight"]
    rows = np.memmap(path, np.float16, "r+", head.offset, head.shape[::-1])
    rows[: ord("a")] = rows[ord("z") + 1 :] = 0
    rows.flush()
    return path
