"""Ties each stage kind's version to its results. `python -m tests.golden` stores today's.

A step whose recipe is unchanged must give the same outputs and metrics: exactly on the platform
where they were stored, and elsewhere, where floating point differs, roughly or not at all.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from quantledger.formats.strict_json import digest_json
from quantledger.ledger.hashing import hash_files
from quantledger.ledger.keys import recipe_of
from quantledger.schemas.record import Record
from tests.tiny_audit import write_tiny_audit
from tests.tiny_checkpoints import write_checkpoint
from tests.tiny_models import write_tiny_model

STORED = Path(__file__).parent / "fixtures" / "golden.json"
PLAN = """
[inputs]
reference = "reference.gguf"
moe = "moe.gguf"
checkpoint = "checkpoint"
calibration = "calibration.txt"
heldout = "heldout"
prompt = "prompt.txt"
logits = "logits.npy"
other-logits = "other.npy"
shards = "teacher"
result = "result.json"
schema = "schema.json"

[stages]
converted = { kind = "convert", source = "checkpoint" }
sampled = { kind = "sample-text", model = "reference", tokens = 512 }
demo = { kind = "demo-text", model = "reference", tokens = 512 }
q4 = { kind = "quantize", model = "reference", type = "Q4_0", calibration = "calibration" }
healed = { kind = "heal", model = "q4", reference = "reference", calibration = "calibration" }
surveyed = { kind = "heal-survey", model = "q4", reference = "reference" }
moe-q4 = { kind = "quantize", model = "moe", type = "Q4_0" }
moe-healed = { kind = "heal", model = "moe-q4", reference = "moe", calibration = "calibration" }
best = { kind = "select", dev = "quality" }
arrays = { kind = "kld-logits", candidate_logits = "logits", reference_logits = "other-logits" }
patch = { kind = "patch-export", base = "q4", result = "healed" }
patched = { kind = "patch-apply", base = "q4", patch = "patch" }
same = { kind = "equivalent", model = "patched", measured = "healed" }
pruned = { kind = "prune-experts", model = "moe", calibration = "calibration", keep = 3 }
explained = { kind = "explain", reference = "reference", candidates = "q4", prompt = "prompt" }
teacher = { kind = "teacher-audit", shards = "shards" }
outside = { kind = "evidence", file = "result", schema = "schema", binds = { "/of" = "prompt" } }
echo = { kind = "command", argv = ["echo", "7"], metrics = { n = '(\\d)' } }
called = { kind = "function", file = "f.py", name = "f" }

[stages.quality]
kind = "kld"
reference = "reference"
candidates = ["q4", "healed"]
text = "heldout"
ctx = 128
drop_overlapping = true
"""


def measure(folder):
    project = write_tiny_audit(folder)
    project.plan(PLAN)
    write_tiny_model(project / "moe.gguf", "granitemoe")
    write_checkpoint(project / "checkpoint")
    for seed, name in enumerate(("logits.npy", "other.npy")):
        np.save(project / name, np.random.default_rng(seed).normal(size=(8, 50)))
    prompt = project.write("prompt.txt", "Once upon a time")
    project.write("result.json", json.dumps({"of": hash_files([prompt])[prompt], "score": 0.5}))
    project.write("schema.json", "{}")
    project.write("f.py", "def f():\n    return {'n': 1}\n")
    shard = project.write("teacher/a.safetensors", "")
    save_file({"top_lp": np.log([[0.5, 0.25]], dtype="f"), "resid": np.array([0.25], "f")}, shard)
    listed = [{"file": shard.name, "sha256": hash_files([shard])[shard]}]
    project.write("teacher/manifest.json", json.dumps({"splits": {"train": listed}}))
    project("run", "--threads", 2, status=None)
    records = [
        Record.model_validate({k: v for k, v in each.items() if k != "origin"})
        for each in project.records()
    ]
    assert [record.error for record in records if record.error] == []
    engine = next(record.environment for record in records if record.environment.identity.engine)
    described = engine.model_dump(include={"identity", "cpu", "python", "packages", "variables"})
    del described["packages"]["quantledger"]
    described["variables"] = described["variables"].get("OPENBLAS_CORETYPE")
    return {"platform": digest_json(described), "steps": {r.stage: _result(r) for r in records}}


def _result(record):
    return {
        "kind": record.kind,
        "version": record.version,
        "recipe": recipe_of(record, record.inputs),
        "defaults": digest_json(record.config),
        "outputs": [output.sha256 for output in record.outputs.values()],
        "metrics": digest_json(record.metrics),
        "figure": record.metrics.get("mean_kld"),
    }


def unannounced(stored, now):
    """The steps that give other results for the same work."""
    return [
        f"{name} gives other results: raise the version of {step['kind']}"
        for name, step in now["steps"].items()
        if (before := stored["steps"].get(name))
        and all(before[key] == step[key] for key in ("recipe", "defaults"))
        and (stored["platform"] == now["platform"] or step["kind"] in EXACT_EVERYWHERE)
        and (before["outputs"], before["metrics"]) != (step["outputs"], step["metrics"])
    ]


EXACT_EVERYWHERE = {"convert", "windows", "overlap", "drop-overlap", "transplant", "evidence"}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        today = measure(scratch)
    if STORED.exists() and (faults := unannounced(json.loads(STORED.read_text()), today)):
        sys.exit("\n".join(faults))
    STORED.write_text(json.dumps(today, indent=1, sort_keys=True) + "\n")
