"""What reports, gates and `inspect` say when some of the text is calibration data."""

import json

import pytest

from quantledger.reports import exports, markdown
from quantledger.reports.html import page
from quantledger.reports.marked import fill
from tests.cli_runner import Project
from tests.reporting import RECEIPT, metrics, opened
from tests.tiny_models import sample_text, write_tiny_model

OVERLAPS = "text overlaps calibration"
KLD = 'kind = "kld"\nreference = "reference"\ntext = "heldout"\nctx = 64'
PAIRED = 'kind = "no-regression"\ncandidate = "leaky"\nbaseline = "plain"\nmargin = 99'
PLAN = f"""
[inputs]
reference = "reference.gguf"
calibration = "heldout/leak.txt"
heldout = "heldout"
leaky = {{ path = "leaky.gguf", calibration = ["calibration"] }}
plain = {{ path = "plain.gguf", calibration = [] }}
vague = {{ path = "vague.gguf", calibration = "unknown" }}

[stages.all]
{KLD}
candidates = ["plain", "leaky", "vague"]

[stages.kept]
{KLD}
candidates = ["plain", "leaky"]
drop_overlapping = true

[gates]
whole = {{ metric = "all.mean_kld", {PAIRED.replace(chr(10), ", ")} }}
part = {{ metric = "kept.mean_kld", {PAIRED.replace(chr(10), ", ")} }}
mean = {{ kind = "threshold", metric = "all.domain_mean.mean_kld", max = 99 }}
clean = {{ kind = "threshold", metric = "all.clean.mean_kld", candidate = "leaky", max = 0 }}
vague = {{ kind = "threshold", metric = "all.clean.mean_kld", candidate = "vague", max = 99 }}
"""


@pytest.fixture(scope="module")
def leaked(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("leaked"))
    for seed, name in enumerate(("reference", "leaky", "plain", "vague")):
        write_tiny_model(project / f"{name}.gguf", seed=seed)
    project.write("heldout/leak.txt", sample_text(1, 120))
    project.write("heldout/clean.txt", sample_text(2, 120).upper())
    project.plan(PLAN)
    project.printed = project("run", status=1).out
    project("receipt", "-o", RECEIPT, status=1)
    return project


def figures(project):
    listed = json.loads(exports.render_json(opened(project).predicate))["figures"]
    by_name = {each["name"]: each for each in listed}
    assert len(by_name) == len(listed)
    return by_name


def verdict(project, gate):
    found = next(each for each in opened(project).predicate.verdicts if each.gate == gate)
    return found.outcome, " ".join(found.reasons)


def test_marked_text_tells_of_failed_gates_and_overlap(leaked):
    def filled(request):
        text = f"<!-- quantledger {request} --><!-- /quantledger -->"
        return fill(text, opened(leaked).predicate, "f")

    assert "**Failed:** the audit did not pass the gate disjoint." in filled("caveats")
    for request in ("all.leaky.mean_kld", "all/score/leaky.mean_kld", "divergence all"):
        assert f"({OVERLAPS})" in filled(request)
    found = figures(leaked)
    for name in ("leaky.leak.mean_kld", "plain-vs-leaky.mean_kld.ratio"):
        assert found[f"all.{name}"]["labels"] == [OVERLAPS]
    for name in ("plain.mean_kld", "leaky.clean.mean_kld", "leaky.domains.clean.mean_kld"):
        assert found[f"all.{name}"]["labels"] == []


def test_a_dropped_domain_is_told_and_fails_no_regression(leaked):
    count = len(metrics(leaked, "kept/kept-windows")["dropped"])
    told = f"overlap calibration data: {count}. No window was scored in leak."
    assert told in leaked.printed
    assert told in markdown.render(opened(leaked).predicate)
    assert verdict(leaked, "whole")[0] == "passed"
    outcome, reasons = verdict(leaked, "part")
    assert (outcome, "No window was scored in leak" in reasons) == ("failed", True)


def test_unknown_calibration_is_never_clean(leaked):
    names = [name for name, each in figures(leaked).items() if each["metric"].startswith("clean.")]
    assert "all.leaky-vs-plain.clean.mean_kld.ratio" in names
    assert [name for name in names if "vague" in name] == []
    recorded = metrics(leaked, "all")
    assert [each["name"] for each in recorded["candidates"] if not each["clean"]] == ["vague"]
    for pair in recorded["pairs"]:
        assert bool(pair["clean"]) == ("vague" not in (pair["candidate"], pair["baseline"]))
    outcome, reasons = verdict(leaked, "vague")
    assert (outcome, "calibration is unknown" in reasons) == ("failed", True)


def test_the_pools_are_shown_exported_and_judged(leaked):
    found, predicate = metrics(leaked, "all"), opened(leaked).predicate
    clean = found["candidates"][1]["clean"]
    span = clean["intervals"]["mean_kld"]
    shown = f"{clean['mean_kld']:.4g} [{span['low']:.4g}, {span['high']:.4g}]"
    assert markdown.escape(shown) + " | - |" in markdown.render(predicate)
    assert "Mean KLD of clean windows" in page.render(predicate)
    ratio = figures(leaked)["all.plain-vs-leaky.domain_mean.mean_kld.ratio"]["value"]
    assert ratio == found["pairs"][0]["domain_mean"]["mean_kld"]["ratio"]
    assert verdict(leaked, "mean")[0] == "passed"
    outcome, reasons = verdict(leaked, "clean")
    assert (outcome, shown in reasons) == ("failed", True)


def test_inspect_marks_the_overlap_of_a_model_made_elsewhere(leaked):
    overlap, receipt = "overlaps the calibration text", ("--receipt", RECEIPT)
    assert overlap in leaked("inspect", "leaky.gguf").out
    assert overlap in leaked("inspect", "leaky.gguf", *receipt).out
    assert overlap not in leaked("inspect", "plain.gguf", *receipt).out
    assert "calibration unknown" in leaked("inspect", "vague.gguf", *receipt).out
