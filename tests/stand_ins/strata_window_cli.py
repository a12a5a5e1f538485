"""Takes the Strata engine's flags and runs the embedded engine. STAND_IN_* variables bend it."""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from quantledger.formats.gguf_header import read_header
from quantledger.runners.engine import Model
from quantledger.schemas.engine import EngineSettings
from tests.stand_ins.files import write_gguf

parser = argparse.ArgumentParser()
for flag in ("metal-gguf", "ple-gguf", "tokens-file", "logits-out"):
    parser.add_argument(f"--{flag}", type=Path, required=True)
for flag in ("n-expert", "ctx", "n-prompt", "n-gen"):
    parser.add_argument(f"--{flag}", type=int, required=True)
options = parser.parse_args()
tokens = [int(word) for word in options.tokens_file.read_text().split()]
assert len(tokens) == options.n_prompt + options.n_gen <= options.ctx
read_header(options.ple_gguf)
if profile := os.environ.get("STRATA_METAL_EXPERT_PROFILE"):
    Path(profile).read_bytes()

header = read_header(options.metal_gguf)
tensors = dict(header.tensors)
if (experts := Path(f"{options.metal_gguf}.experts")).exists():
    tensors |= read_header(experts).tensors

# The tokens that have just been read when the first and the last row are computed.
first, last = options.n_prompt - 1, len(tokens) - 2
if row := os.environ.get("STAND_IN_FIRST_ROW"):
    first, last = {"first-generated": (first + 1, last + 1), "start": (0, last + 1)}[row]
with TemporaryDirectory() as folder:
    whole = write_gguf(Path(folder, "whole.gguf"), header.metadata.encoded, tensors.values())
    if bonus := float(os.environ.get("STRATA_METAL_MOCE_BONUS", 0)):
        router = read_header(whole).tensors["blk.0.ffn_gate_inp.weight"]
        weights = np.memmap(whole, np.float32, "r+", router.offset, router.shape[::-1])
        weights[0] *= 1 + bonus
        weights.flush()
    with Model(whole, EngineSettings(), 1) as model:
        context = model.context(tokens=options.ctx + 1, outputs=options.ctx)
        started = time.perf_counter()
        rows = np.concatenate([*map(np.copy, context.logits([*tokens, 0][: last + 2], first + 1))])
        seconds = time.perf_counter() - started

match os.environ.get("STAND_IN_DTYPE", "float32"):
    case "bfloat16":
        rows = ((rows.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    case dtype:
        rows = rows.astype(dtype)
options.logits_out.write_bytes(os.environb.get(b"STAND_IN_HEADER", b"") + rows.tobytes())
print(f"decode: {options.n_gen / seconds:.2f} tok/s")
