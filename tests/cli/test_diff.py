import hashlib
import struct

import numpy as np
import pytest

from quantledger.formats import gguf_values, spans
from tests.gguf_files import u32, write_gguf
from tests.model_files import split
from tests.tiny_models import write_tiny_model

DATA = np.arange(64, dtype="<f4").tobytes()


def test_a_model_and_its_shards_are_the_same(project):
    model = write_tiny_model(project / "m.gguf")
    found = project("diff", model, split(model, project / "m"), "--json").json
    assert (found["same"], len(found["identical"])) == (True, 21)


@pytest.mark.parametrize(
    ("tensor", "differences"),
    [
        (("t", (16, 4), 0, DATA), ["shape"]),
        (("t", (8, 8), 26, DATA), ["type"]),
        (("t", (8, 8), 0, DATA[:-1] + b"\1"), ["data"]),
        (("t", (8, 4), 0, DATA[:128]), ["shape", "data"]),
        (("t", (8, 8), 999, DATA[::-1]), ["type", "data"]),
    ],
)
def test_any_one_difference_in_a_tensor_shows(project, monkeypatch, tensor, differences):
    monkeypatch.setattr(spans, "BUFFER_BYTES", 50)
    a = write_gguf(project / "a.gguf", [("t", (8, 8), 0, DATA)])
    b = write_gguf(project / "b.gguf", [tensor])
    (changed,) = project("diff", a, b, "--json", "--numeric", status=1).json["changed"]
    assert changed["differences"] == differences
    assert changed["a"]["sha256"] == hashlib.sha256(DATA).hexdigest()
    assert changed["b"]["sha256"] == hashlib.sha256(tensor[3]).hexdigest()
    assert (changed["error"] is None) == ("shape" in differences or tensor[2] == 999)
    assert "1 changed" in project("diff", a, b, "--numeric", status=1).out


def test_a_renamed_tensor_shows(project):
    a, b = (write_gguf(project / name, [(name, (64,), 0, DATA)]) for name in "ab")
    found = project("diff", a, b, "--json", status=1).json
    assert [[t["name"] for t in found[key]] for key in ("removed", "added")] == [["a"], ["b"]]


def test_metadata_differs_by_value_type_or_presence_and_not_by_order(project):
    a = write_gguf(project / "a", metadata={"same": u32(1), "value": u32(1), "type": u32(1)})
    other = {"new": u32(5), "type": struct.pack("<Ii", 5, 1), "value": u32(2), "same": u32(1)}
    found = project("diff", a, write_gguf(project / "b", metadata=other), "--json", status=1)
    assert found.json["metadata"] == [
        {"key": "value", "a": "1", "b": "2"},
        {"key": "type", "a": "1 (uint32)", "b": "1 (int32)"},
        {"key": "new", "a": None, "b": "5"},
    ]


def test_the_numeric_error_is_that_of_the_whole_tensor(project, monkeypatch):
    monkeypatch.setattr(gguf_values, "_WEIGHTS_AT_ONCE", 100)
    exact = np.random.default_rng(0).normal(size=(7, 32)).astype("<f4")
    a = write_gguf(project / "a", [("t", (32, 7), 0, exact.tobytes())])
    b = write_gguf(project / "b", [("t", (32, 7), 1, exact.astype("<f2").tobytes())])
    (changed,) = project("diff", a, b, "--json", "--numeric", status=1).json["changed"]
    error = exact.astype("<f2").astype(float) - exact
    assert changed["error"] == pytest.approx(
        {
            "rms": np.sqrt(np.mean(error**2)),
            "relative_rms": np.linalg.norm(error) / np.linalg.norm(exact),
            "largest": np.abs(error).max(),
        }
    )
