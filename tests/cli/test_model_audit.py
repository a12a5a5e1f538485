"""Plans and single commands on tiny models, through the real engine."""

import json
import shutil

import numpy as np
import pytest

from quantledger.formats.gguf_header import read_tensors
from tests.cli_runner import Project
from tests.forgery import rehash, rewrite, statement
from tests.tiny_audit import write_tiny_audit
from tests.tiny_models import sample_text, write_tiny_model

RECEIPT = "out/audit.receipt.json"
KLD = ["--reference", "reference.gguf", "--ctx", 128, "--text"]
HEAL = ["heal", "out/q4.gguf", "-o", "new.gguf", "--reference"]


@pytest.fixture
def audit(audited):
    return audited


def ran(project, status=0):
    stages = project("run", "--json", status=status).json["stages"]
    return [stage["name"] for stage in stages if stage["action"] == "ran"]


def why_failed(project, gate):
    verdict = project.verdicts()[gate]
    assert verdict["outcome"] == "failed"
    return " ".join(verdict["reasons"])


def test_the_whole_audit(audit):
    assert [record["stage"] for record in audit.records()][:2] == [
        "quality/windows",
        "quality/disjoint/calibration",
    ]
    before, after = (read_tensors(audit / f"out/{name}.gguf") for name in ("q4", "healed"))
    assert {n: (t.type_id, t.offset) for n, t in before.items()} == {
        n: (t.type_id, t.offset) for n, t in after.items()
    }
    assert ran(audit) == []
    assert "healed against q4" in audit("run").out
    audit("verify", RECEIPT, "--artifacts", ".", "--plan", "audit.toml")
    environment = audit.records()[0]["environment"]
    assert environment["identity"]["engine"]["backend"]
    assert any("llama" in name for name in environment["engine_libraries"])


def test_a_receipt_holds_no_text(audit):
    content = json.dumps(statement(audit / RECEIPT))
    text = audit.read("heldout/first.txt") + audit.read("calibration.txt")
    assert not any(text[start : start + 16] in content for start in range(len(text) - 16))


def test_it_reproduces_bit_for_bit_without_asking(audit):
    stages = audit("reproduce", RECEIPT, "--json").json["stages"]
    assert {stage["result"] for stage in stages} == {"bit-identical"}


def test_reference_logits_serve_a_new_candidate_and_are_rebuilt_only_when_needed(audit):
    audit.edit("audit.toml", '["q4", "healed"]', '["q4", "healed", "q8"]')
    audit.plan(
        audit.read("audit.toml") + '[stages.q8]\nkind="quantize"\nmodel="reference"\ntype="q8_0"'
    )
    assert ran(audit) == ["q8", "quality/score/q8", "quality"]
    audit("gc", "--yes")
    assert ran(audit) == []
    audit.edit("audit.toml", "q8_0", "q5_0")
    again = ran(audit)
    assert "quality/reference" in again
    assert not {"q4", "healed", "healed/tensors"} & set(again)


def test_an_engine_variable_is_stale_here_but_not_for_gate(audit, monkeypatch):
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    monkeypatch.setenv("LLAMA_API_KEY", "not-for-the-record")
    causes = [cause for cause in audit.causes() if cause["kind"] == "variable"]
    assert {(c["name"], c["recorded"], c["now"]) for c in causes} == {
        ("GGML_CPU_DISABLE_FUSION", None, "1")
    }
    audit("gate")


def test_another_engine_build_is_named(audit):
    import sqlite3

    with sqlite3.connect(audit / ".quantledger/cache.sqlite") as cache:
        cache.execute("""UPDATE memos SET value = json_set(value, '$.backend', 'Other')""")
    cause = audit.causes()[0]
    assert (cause["kind"], cause["name"], cause["now"]) == ("engine", "backend", "Other")


def test_a_swapped_model_fails_fresh_and_bound(audit):
    model = audit / "out/healed.gguf"
    model.write_bytes(model.read_bytes()[:-4] + b"swap")
    assert 'its output "healed" changed' in why_failed(audit, "fresh")
    assert 'other bytes than today\'s "healed"' in why_failed(audit, "bound")
    assert "no fresh record" in why_failed(audit, "healing-helps")


def test_figures_from_different_engines_are_not_compared(audit):
    def mix_engines(content):
        predicate = content["predicate"]
        score = next(r for r in predicate["records"] if r["stage"] == "quality/score/q4")
        score["environment"]["identity"]["engine"]["backend"] = "Other"
        rehash(predicate)

    rewrite(audit / RECEIPT, mix_engines)
    assert "different engines" in audit("verify", RECEIPT, status=1).out


def test_a_receipt_cannot_leave_out_the_overlap_check(audit):
    def drop_the_check(content):
        steps = content["predicate"]["protocol"]["steps"]
        next(step for step in steps if step["kind"] == "overlap")["inputs"]["calibration"][
            "source"
        ] = "heldout"

    rewrite(audit / RECEIPT, drop_the_check)
    assert 'It says that "disjoint" passed' in audit("verify", RECEIPT, status=1).out


def only_q4(audit, declaration, text="heldout"):
    audit.plan(f"""
        [inputs]
        reference = "reference.gguf"
        calibration = "calibration.txt"
        heldout = "{text}"
        theirs = {{ path = "out/q4.gguf" {declaration} }}
        [stages.quality]
        kind = "kld"
        reference = "reference"
        candidates = "theirs"
        text = "heldout"
        ctx = 128
    """)


def test_a_quant_made_elsewhere_must_declare_its_origin_and_calibration(audit):
    only_q4(audit, "")
    audit("run", status=1)
    assert "is not an ancestor" in why_failed(audit, "bound")
    assert 'does not say what "theirs" was calibrated on' in why_failed(audit, "disjoint")
    only_q4(audit, ', derived_from = "reference", calibration = "unknown"')
    assert "theirs (calibration unknown)" in audit("run").out
    assert "theirs (calibration unknown)" in audit.read("out/audit.report.md")
    only_q4(audit, ', derived_from = "reference", calibration = "none"')
    assert "unknown" not in audit("run").out


def test_a_command_that_makes_a_model_must_declare_its_calibration(audit):
    audit.plan(
        audit.read("audit.toml").partition("[gates")[0]
        + '[stages.mine]\nkind="command"\nargv=["true"]\nedits={"m.gguf"="q4"}\n'
    )
    audit.edit("audit.toml", '["q4", "healed"]', '["mine"]')
    audit.edit("audit.toml", '["healed"]', '["mine"]')
    audit("run", status=1)
    assert 'does not say what "mine"' in why_failed(audit, "disjoint")
    audit.plan(audit.read("audit.toml") + "calibration = []")
    before = len(audit.records())
    audit("run")
    # Nothing is measured again: the summary alone gains the figures of clean windows.
    assert [record["kind"] for record in audit.records()[before:]] == ["kld-summary"]


def test_a_model_is_not_its_own_reference(audit):
    only_q4(audit, ', derived_from = "reference", calibration = []')
    audit.edit("audit.toml", "out/q4.gguf", "reference.gguf")
    audit("run", status=1)
    assert "same file as its reference" in why_failed(audit, "bound")


def test_overlap_in_a_scored_span_fails_and_in_context_needs_the_windows_name(audit):
    leaked, clean = audit.read("calibration.txt")[:40], sample_text(9, 200)
    only_q4(audit, ', derived_from = "reference", calibration = "calibration.txt"', "leaky.txt")
    audit.write("leaky.txt", leaked + clean)
    audit("run", status=1)
    reason = why_failed(audit, "disjoint")
    assert "the context of window" in reason
    window = reason.split('"')[1]
    audit.plan(audit.read("audit.toml") + f'[gates.disjoint]\nallow_context = ["{window}"]')
    assert f"as allowed, in: {window}" in audit("run").out
    audit.write("leaky.txt", clean[:85] + leaked + clean[85:])
    audit("run", status=1)
    assert f'the scored span of window "{window}" overlaps' in why_failed(audit, "disjoint")


def test_gates_judge_the_worse_end_of_the_interval(audit):
    found = audit("run", "--json").json["divergence"]["quality"]
    healed = found["candidates"][1]
    high = healed["intervals"]["mean_kld"]["high"]
    pair = next(pair for pair in found["pairs"] if pair["candidate"] == "healed")
    ratio = pair["metrics"]["mean_kld"]
    between = (ratio["ratio"] + ratio["ratio_interval"]["high"]) / 2
    threshold = 'kind="threshold"\nmetric="quality.mean_kld"\ncandidate="healed"\nmax='
    paired = 'metric="quality.mean_kld"\ncandidate="{}"\nbaseline="{}"\nkind='
    forward, backward = paired.format("healed", "q4"), paired.format("q4", "healed")
    gates = {
        "above-the-interval": (f"{threshold}{high * 1.001}", "passed"),
        "above-the-point": (f"{threshold}{(healed['mean_kld'] + high) / 2}", "failed"),
        "every-candidate": (
            f'kind="threshold"\nmetric="quality.mean_kld"\nmax={high * 1.001}',
            "failed",
        ),
        "no-such-metric": ('kind="threshold"\nmetric="quality.mean_kdl"\nmax=9', "failed"),
        "ratio-at-the-point": (f'{forward}"improves"\nmax_ratio={between}', "failed"),
        "backward": (f'{backward}"improves"', "failed"),
        "no-regression": (f'{forward}"no-regression"\nmargin=0', "passed"),
        "regression": (f'{backward}"no-regression"\nmargin=0', "failed"),
        "within-the-margin": (f'{backward}"no-regression"\nmargin=9', "passed"),
    }
    audit.plan(
        audit.read("audit.toml") + "".join(f"[gates.{n}]\n{g}\n" for n, (g, _) in gates.items())
    )
    verdicts = audit.verdicts()
    assert {name: verdicts[name]["outcome"] for name in gates} == {
        n: o for n, (_, o) in gates.items()
    }


def test_with_too_few_windows_gates_fail(audit):
    audit.edit("audit.toml", 'text = "heldout"', 'text = "heldout"\nwindows = 2')
    audit("run", status=1)
    assert "no interval" in why_failed(audit, "healing-helps")


def test_single_commands_give_the_plans_bytes_and_figures(finished, tmp_path):
    project = write_tiny_audit(tmp_path)
    project(
        "quantize",
        "reference.gguf",
        "--type",
        "q4_0",
        "--calibration",
        "calibration.txt",
        "--set",
        "ctx=128",
        "-o",
        "q.gguf",
    )
    shown = project(
        "heal",
        "q.gguf",
        "--reference",
        "reference.gguf",
        "--calibration",
        "calibration.txt",
        "--ctx",
        128,
        "--tokens",
        4096,
        "-o",
        "h.gguf",
    ).out
    assert "tensors were replaced" in shown
    assert (project / "h.gguf").read_bytes() == (finished / "out/healed.gguf").read_bytes()
    found = project("kld", "h.gguf", "reference.gguf", *KLD, "heldout", "--json").json
    planned = finished("run", "--json").json["divergence"]["quality"]["candidates"][1]
    assert [each["mean_kld"] for each in found["candidates"]] == [planned["mean_kld"], 0]
    assert found["candidates"][0]["labels"] == []
    assert "calibration.txt" in project("why", "h.gguf").out


def test_kld_finds_calibration_in_the_ledger_under_any_name(audit):
    (audit / "out/healed.gguf").rename(audit / "renamed.gguf")
    assert (
        "scored span"
        in audit("kld", "renamed.gguf", *KLD, "calibration.txt", "--windows", 1, status=1).out
    )


def test_kld_labels_a_quant_that_the_ledger_does_not_know(audit):
    shown = audit("kld", "out/q4.gguf", *KLD, "heldout", "--workspace", "new").out
    assert "q4 (calibration unknown)" in shown
    assert "an input can declare its `calibration`" in shown
    assert "Worst tokens" in shown


def test_compare_refuses_a_wrong_key_before_it_measures(project):
    project("keygen", "me")
    refused = project("compare", "a.gguf", "b.gguf", "--text", "t", "--sign", "me.pub", status=2)
    assert "me.pub is not a private key" in refused.err


def test_compare_signs_its_receipt(audit):
    audit("keygen", "me")
    models = ["reference.gguf", "out/q4.gguf", "out/healed.gguf"]
    audit("compare", *models, "--ctx", 128, "--text", "heldout", "--sign", "me.key")
    audit("verify", "compare.receipt.json", "--key", "me.pub", "--artifacts", ".")


def test_several_calibration_files_after_one_flag(audit):
    audit(
        "quantize",
        "reference.gguf",
        "--type",
        "Q4_0",
        "--calibration",
        "heldout/first.txt",
        "heldout/second.txt",
        "-o",
        "q.gguf",
    )
    assert set(audit.records()[-2]["inputs"]) == {"model", "calibration[0]", "calibration[1]"}


def test_transplant_carries_side_files(audit):
    shutil.copy(audit / "out/q4.gguf", audit / "b.gguf")
    audit.write("b.gguf.experts", "experts")
    arguments = [
        "b.gguf",
        "--from",
        "out/healed.gguf",
        "--tensors",
        "ffn_down",
        "--side",
        ".experts",
    ]
    assert audit("transplant", *arguments, "-o", "t.gguf", "--json").json["replaced"] == 2
    assert audit.read("t.gguf.experts") == "experts"
    assert (
        "would overwrite the input" in audit("transplant", *arguments, "-o", "b.gguf", status=2).err
    )


def test_kld_of_logit_arrays(project):
    np.save(project / "a.npy", np.log([[0.5, 0.5]]))
    np.save(project / "b.npy", np.log([[0.25, 0.75]]))
    found = project("kld", "--logits", "b.npy", "--reference-logits", "a.npy", "--json").json
    assert found["candidates"][0]["mean_kld"] == pytest.approx(0.5 * np.log(4 / 3), abs=1e-7)


def test_disjoint_on_token_ids(project):
    project.write("cal.txt", " ".join(map(str, range(100))))
    project.write("clean.txt", " ".join(map(str, [*range(15), *range(200, 220)])))
    project.write("dirty.txt", " ".join(map(str, [*range(200, 220), *range(40, 56)])))
    project("disjoint", "cal.txt", "clean.txt")
    found = project("disjoint", "cal.txt", "clean.txt", "dirty.txt", "--json", status=1).json
    assert [len(each["overlapping"]) for each in found["evaluations"]] == [0, 1]
    assert "token 40" in project("disjoint", "cal.txt", "dirty.txt", status=1).out


@pytest.mark.parametrize(
    ("command", "culprit"),
    [
        (["kld", "absent.gguf", *KLD, "heldout"], "absent.gguf"),
        (["kld", "empty.gguf", *KLD, "heldout"], "empty.gguf"),
        (["kld", "cut.gguf", *KLD, "heldout"], "cut.gguf"),
        (["kld", "calibration.txt", *KLD, "heldout"], "calibration.txt"),
        (["kld", "foreign.gguf", *KLD, "heldout"], "foreign.gguf"),
        (["kld", "out/q4.gguf", *KLD, "short.txt"], "short.txt"),
        (["kld", "out/q4.gguf", *KLD, "ids.txt"], "ids.txt holds only whole numbers"),
        (["kld", "out/q4.gguf", "--reference", "reference.gguf"], "--text"),
        (["quantize", "cut.gguf", "--type", "Q4_0", "-o", "new.gguf"], "cut.gguf"),
        (["quantize", "reference.gguf", "--type", "Q4_9", "-o", "new.gguf"], "Q4_9"),
        ([*HEAL, "foreign.gguf", "--calibration", "heldout"], "foreign.gguf"),
        ([*HEAL, "reference.gguf", "--calibration", "short.txt"], "short.txt"),
        (
            [
                "transplant",
                "out/q4.gguf",
                "--from",
                "out/healed.gguf",
                "--tensors",
                "nothing",
                "-o",
                "new.gguf",
            ],
            "nothing",
        ),
        (["convert", "reference.gguf", "-o", "new.gguf"], "needs no conversion"),
        (["disjoint", "calibration.txt", "short.txt"], "short.txt"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(audit, command, culprit):
    audit.write("empty.gguf", "")
    audit.write("ids.txt", " ".join(map(str, range(200))))
    audit.write("short.txt", "few words")
    (audit / "cut.gguf").write_bytes((audit / "reference.gguf").read_bytes()[:-100])
    write_tiny_model(audit / "foreign.gguf", merges=("x y", "e r", "i n", "a n", "o n"))
    before = sorted(audit.root.iterdir())
    result = audit(*command, "--json", status=2)
    assert culprit in result.json["error"]
    assert result.err.count("✗") == 1
    assert sorted(audit.root.iterdir()) == before


def test_init_writes_a_plan_that_loads_and_never_replaces_one(tmp_path):
    project = Project(tmp_path)
    write_tiny_model(project / 'od"d $name.gguf')
    project("init", 'od"d $name.gguf')
    assert "healed is stale: it has not run" in project("status", status=1).out
    project("init", "owner/repo", status=2)
    project("init", "owner/repo", "-o", "hub.toml")
    assert 'base = "hf://owner/repo"' in project.read("hub.toml")
    project("status", "hub.toml", status=1)


def test_the_figures_must_be_about_a_release_file(audit):
    write_tiny_model(audit / "other.gguf", seed=5)
    audit.edit("audit.toml", "[inputs]", '[inputs]\nother = "other.gguf"')
    audit.edit("audit.toml", 'release = ["healed"]', 'release = ["healed", "other"]')
    assert "other: released, but not measured" in audit("gate").out
    audit.edit("audit.toml", '["healed", "other"]', '["other"]')
    assert "none is about a release file: other" in why_failed(audit, "bound")
