"""Past each limit, a file is refused by name with little memory, and the manual has the figure."""

import json
import multiprocessing
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from quantledger.formats.gguf_header import read_header
from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.hub_folder import HubFolder
from quantledger.formats.imatrix import read_imatrix
from quantledger.formats.logit_array import LogitArray
from quantledger.formats.patch import read_patch
from quantledger.formats.scores import read_scores
from quantledger.formats.strict_json import read_json
from quantledger.formats.teacher import ShardFile, read_teacher_manifest
from quantledger.formats.tensor_list import read_tensor_list
from quantledger.formats.token_ids import read_ids, read_manifest
from quantledger.ledger.exchange import read_export
from quantledger.ledger.signing import require_signature
from quantledger.pipeline.loading import load_plan
from quantledger.pipeline.verify import Demands, verify
from quantledger.schemas.receipt import PAYLOAD_TYPE
from quantledger.stages.conversion.sentence_pieces import read_sentence_pieces
from tests.capped import capped, read_text_blocks
from tests.gguf_files import name, write_gguf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds RLIMIT_AS")

MANUAL = (Path(__file__).parents[2] / "docs/inputs.md").read_text("utf-8")
HUGE = 20 << 30
STAGE = '[stages.{}]\nkind = "command"\nargv = ["echo", {}]\noutputs = ["{}"]\n'
CELLS = f"matrix.n = {list(range(1000))}\n"
verified = partial(verify, demands=Demands())


def envelope(**fields):
    return json.dumps({"payloadType": PAYLOAD_TYPE, "payload": "", "signatures": []} | fields)


def gguf(value, keys=1, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + name("k") + value


def npy(header):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode()


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


def floats(shape):
    return npy(repr({"descr": "<f4", "fortran_order": False, "shape": shape}))


def stages(count, argument='"{n}"', more=CELLS):
    return "".join(STAGE.format(f"s{n}", argument, f"o{n}-{{n}}") + more for n in range(count))


# The reader, the limit, what makes the file's start, and the size that zeros then bring it to.
PAST_A_LIMIT = {
    "JSON size": (read_json, "256 MiB", lambda: "[", HUGE),
    "JSON values": (read_json, "16,777,216", lambda: "[" + "[]," * 12_000_000, 0),
    "JSON nesting": (read_json, "100 levels", lambda: "[" * 101 + "]" * 101, 0),
    "JSON nesting without end": (read_json, "100 levels", lambda: '{"a":' * 10**6, 0),
    "receipt size": (verified, "256 MiB", lambda: "{", HUGE),
    "signatures": (verified, "100", lambda: envelope(signatures=[{}] * 10**6), 0),
    "ledger export": (read_export, "256 MiB", lambda: "{", HUGE),
    "key": (partial(require_signature, b"", []), "1 MiB", lambda: "GGUF", HUGE),
    "plan size": (load_plan, "4 MiB", lambda: "", HUGE),
    "plan values": (load_plan, "262,144", lambda: "a = [" + "0," * 300_000, 0),
    "plan nesting": (load_plan, "32 levels", lambda: "a = " + "[" * 40 + "]" * 40, 0),
    "dotted key": (load_plan, "32 levels", lambda: "a . 'b'.\"c\"." * 50_000 + "d = 1", 0),
    "cells": (load_plan, "1,000", lambda: stages(1, '"{m}"', CELLS + "matrix.m = [1, 2]"), 0),
    "stages": (load_plan, "20,000", lambda: stages(30), 0),
    "copied table": (load_plan, "16 MiB", lambda: stages(1, f'"{"x" * 10**6}"'), 0),
    "repeated value": (
        load_plan,
        "16 MiB",
        lambda: stages(1, f'"{"{n}" * 10**5}"', f'matrix.n = ["{"x" * 10**5}"]'),
        0,
    ),
    "JSONL record": (read_text_blocks, "67,108,864", lambda: '{"text": "a"}\n{"text": "', HUGE),
    "JSONL values": (
        read_text_blocks,
        "16,777,216",
        lambda: '{"text": "a"}\n{"x": [' + "[]," * 12_000_000,
        0,
    ),
    "endless word": (read_text_blocks, "16,777,216", lambda: "a", HUGE),
    "blank start": (read_text_blocks, "16,777,216", lambda: " " * 17_000_000, 0),
    "blank stretch": (read_text_blocks, "16,777,216", lambda: "a" + "\n" * 17_000_000, 0),
    "endless id": (read_ids, "1 MiB", lambda: "1" * (3 << 19), 0),
    "header size": (read_header, "256 MiB", lambda: gguf(struct.pack("<IQ", 8, 1 << 30)), HUGE),
    "tensors": (read_header, "262,144", lambda: gguf(b"", tensors=1 << 19), HUGE),
    "keys": (read_header, "65,536", lambda: gguf(b"", keys=1 << 17), HUGE),
    "items": (read_header, "16,777,216", lambda: gguf(struct.pack("<IIQ", 9, 8, 1 << 25)), HUGE),
    "arrays": (read_header, "131,072", lambda: gguf(struct.pack("<IIQ", 9, 9, 1 << 20)), HUGE),
    "imatrix size": (read_imatrix, "8,192 MiB", lambda: "GGUF", HUGE),
    "imatrix tensors": (read_imatrix, "262,144", lambda: struct.pack("<I", 1 << 30), 99),
    "tensor list": (read_tensor_list, "262,144", lambda: struct.pack("<I", 1 << 30), 99),
    "row of logits": (LogitArray, "4,194,304", lambda: floats((1, 1 << 26)), 1 << 29),
    "SentencePiece": (read_sentence_pieces, "32 MiB", lambda: "", HUGE),
}
OVERSTATED = {
    "npy header": (LogitArray, lambda: b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"),
    "npy shape": (LogitArray, lambda: floats((1 << 70, 2))),
    "npy nesting": (LogitArray, lambda: npy("(" * 5000)),
    "imatrix values": (read_imatrix, lambda: struct.pack("<II1sII", 1, 1, b"a", 1, 2**31 - 1)),
    "teacher shard": (ShardFile, lambda: struct.pack("<Q", 1 << 40) + b"{}"),
    "scores": (read_scores, lambda: struct.pack("<Q", 1 << 40) + b"{}"),
    "shards": (read_teacher_manifest, lambda: json.dumps({"splits": {"a": [0] * 3_000_000}})),
    "messages": (
        read_text_blocks,
        lambda: '{"text": "a"}\n' + json.dumps({"messages": [0] * 3_000_000}),
    ),
}


@pytest.fixture(scope="module")
def refusal():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda *call: child.submit(capped, *call).result()


def written(path, start, size=0):
    with path.open("wb") as file:
        file.write(start.encode() if isinstance(start, str) else start)
        file.truncate(max(size, file.tell()))
    return path


def assert_names(message, path, limit):
    assert str(path) in message
    assert limit in message.partition("the limit")[2]
    assert limit in MANUAL


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(refusal, tmp_path, case):
    read, limit, start, size = PAST_A_LIMIT[case]
    path = written(tmp_path / "file", start(), size)
    assert_names(refusal(read, path), path, limit)
    path.unlink()


@pytest.mark.parametrize("case", OVERSTATED)
def test_sizes_that_are_not_there_and_millions_of_mistakes_are_refused(refusal, tmp_path, case):
    read, content = OVERSTATED[case]
    assert str(tmp_path) in refusal(read, written(tmp_path / "file", content()))


def test_a_manifest_past_its_limit_is_refused(refusal, tmp_path):
    entries = [{"name": "a", "n_prompt": 0, "n_gen": 1}] * 200_001
    path = written(tmp_path / "manifest.json", json.dumps(entries))
    assert_names(refusal(read_manifest, tmp_path), path, "200,000")


def test_a_lock_past_its_limit_is_refused(refusal, tmp_path):
    plan = written(tmp_path / "a.toml", stages(1, more=""))
    lock = written(tmp_path / "a.lock", "{", HUGE)
    assert_names(refusal(load_plan, plan), lock, "256 MiB")


@pytest.mark.parametrize(
    ("start", "limit"),
    [
        (struct.pack("<Q", 1 << 30) + b"{", "256 MiB"),
        (safetensors(json.dumps({"a": {"dtype": "F32", "shape": [9] * 10**6}})), "8"),
    ],
    ids=["header", "dimensions"],
)
def test_a_checkpoint_past_a_limit_is_refused(refusal, tmp_path, start, limit):
    path = written(tmp_path / "model.safetensors", start)
    assert_names(refusal(HubFolder(tmp_path).tensors), path, limit)


def test_a_patch_cannot_ask_for_a_terabyte_of_zeros(refusal, tmp_path):
    keys = {"version": 1, "base": ["0" * 64], "result": ["1" * 64]}
    keys["recipe"] = json.dumps([[["zeros", 1 << 24]] * (1 << 16)])
    metadata = {f"quantledger.patch.{key}": encode_value(value) for key, value in keys.items()}
    path = write_gguf(tmp_path / "a.gguf", metadata=metadata)
    assert_names(refusal(read_patch, path), path, "64 MiB")


def test_the_header_of_a_model_larger_than_the_cap_is_read(refusal, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", [("large", (1 << 30,), 0, b"")])
    assert refusal(read_header, written(path, path.read_bytes(), HUGE)) is None
