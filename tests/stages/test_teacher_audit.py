import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import log_softmax

from quantledger.errors import BadInput, Refused
from quantledger.formats import teacher
from quantledger.pipeline.locations import Location, describe
from quantledger.schemas.evidence import FINDINGS_KEY
from quantledger.stages.base import Job
from quantledger.stages.teacher_audit import TeacherAudit


def distribution(seed, shape=(50,)):
    logits = np.random.default_rng(seed).normal(0, 3, (*shape, 40))
    top = np.sort(log_softmax(logits, axis=-1))[..., -8:].astype(np.float32)
    return {"top_lp": top, "resid": (1 - np.exp(top).sum(axis=-1, dtype=float)).astype(np.float32)}


def write_set(folder, splits, metadata=None, **more):
    folder.mkdir(parents=True, exist_ok=True)
    listed = {}
    for split, shards in splits.items():
        listed[split] = []
        for number, tensors in enumerate(shards):
            save_file(tensors, path := folder / f"{split}-{number}.safetensors", metadata)
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            listed[split].append({"file": path.name, "sha256": digest})
    (folder / "manifest.json").write_text(json.dumps({"splits": listed} | more))
    return folder


def audit(folder, **settings):
    artifacts = describe({"shards": Location(folder, "shards")}, None)
    job = Job({"shards": folder}, artifacts, folder / "unused", folder / "unused", 2)
    return TeacherAudit(shards="shards", **settings).run(job)


def test_the_aggregates_match_a_plain_computation(tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "_VALUES_AT_ONCE", 56)
    train, valid = distribution(0), distribution(1, (3, 5))
    train["resid"][[3, 49]] += [2e-6, 5e-5]
    valid["top_lp"][2, 4], valid["resid"][2, 4] = [-90] * 7 + [0], 0
    found = audit(write_set(tmp_path, {"train": [train, distribution(2)], "valid": [valid]}))
    del found[FINDINGS_KEY]
    assert found == {
        "files": 3,
        "rows": 115,
        "splits": {"train": 100, "valid": 15},
        "over_1e-6": 2,
        "over_1e-4": 0,
        "zero_residuals": 1,
        "lowest_log_probability": -90,
        "max_mass_error": pytest.approx(5e-5, rel=0.01),
    }


@pytest.mark.parametrize(
    ("tensor", "value", "cause"),
    [
        ("top_lp", np.nan, "1 hold NaN or infinity, first in train-1"),
        ("top_lp", -np.inf, "1 hold NaN or infinity"),
        ("resid", np.inf, "1 hold NaN or infinity"),
        ("top_lp", 1e-9, "1 have a log-probability above 0"),
        ("top_lp", 1e30, "1 have a log-probability above 0"),
        ("resid", -1e-9, "1 have a residual below 0"),
        ("resid", 0.9, "1 have a mass that is not 1"),
    ],
)
def test_one_bad_row_fails_the_set(tmp_path, tensor, value, cause):
    bad = distribution(1)
    bad[tensor][-1] = value
    with pytest.raises(Refused, match=cause):
        audit(write_set(tmp_path, {"train": [distribution(0), bad]}))


def test_a_wider_tolerance_counts_as_an_override(tmp_path):
    loose = distribution(0)
    loose["resid"][:2] += 2e-4
    with pytest.raises(Refused, match="2 have a mass"):
        audit(write_set(tmp_path, {"train": [loose]}))
    found = audit(tmp_path, tolerance=1e-3)
    assert (found["over_1e-4"], found[FINDINGS_KEY]["flags"]["overridden"]) == (2, True)


@pytest.mark.parametrize("splits", [{}, {"train": []}, {"train": [distribution(0, (0,))]}])
def test_an_empty_set_fails(tmp_path, splits):
    with pytest.raises(Refused, match=r"no (files|rows)"):
        audit(write_set(tmp_path, splits))


def test_files_must_be_the_listed_ones(tmp_path):
    write_set(tmp_path, {"train": [distribution(0)], "valid": [distribution(0)]})
    save_file(distribution(1), tmp_path / "stray.safetensors")
    coverage = audit(tmp_path)[FINDINGS_KEY]["coverage"]
    assert (coverage["extra"]["count"], coverage["repeated"]["count"]) == (1, 1)
    (tmp_path / "stray.safetensors").replace(tmp_path / "valid-0.safetensors")
    with pytest.raises(Refused, match=r"valid-0\.safetensors is not the file"):
        audit(tmp_path)
    (tmp_path / "train-0.safetensors").unlink()
    with pytest.raises(Refused, match="which is missing"):
        audit(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"resid": np.zeros(49, np.float32)}, "has the shape"),
        ({"top_lp": np.zeros((50, 8), np.int32)}, "top_lp is I32"),
        ({"resid": None}, "no tensor resid"),
    ],
)
def test_a_shard_of_another_form_is_named(tmp_path, change, cause):
    tensors = {name: each for name, each in (distribution(0) | change).items() if each is not None}
    with pytest.raises(BadInput, match=f"train-0.*{cause}"):
        audit(write_set(tmp_path, {"train": [tensors]}))


@pytest.mark.parametrize(
    ("said", "declared", "expected"),
    [
        ({}, {}, None),
        ({}, {"synthetic": False}, False),
        ({"source": {"is_synthetic": True}}, {"synthetic": False}, True),
        ({"synthetic": False, "metadata": {"synthetic": "True"}}, {}, True),
        ({"metadata": {"synthetic": "false"}}, {}, False),
    ],
)
def test_any_synthetic_flag_is_passed_on(tmp_path, said, declared, expected):
    found = audit(write_set(tmp_path, {"train": [distribution(0)]}, **said), flags=declared)
    assert found[FINDINGS_KEY]["flags"]["synthetic"] is expected


def test_synthetic_data_fails_the_release_gate(project):
    project.plan("""
        inputs.shards = "teacher"
        stages.teacher = { kind = "teacher-audit", shards = "shards" }
        gates.ship = { kind = "release", evidence = "teacher" }
    """)
    write_set(project / "teacher", {"train": [distribution(0)]}, synthetic=False)
    project("run")
    write_set(project / "teacher", {"train": [distribution(0)]}, synthetic=True)
    assert '"teacher" is synthetic' in project("run", status=1).text
