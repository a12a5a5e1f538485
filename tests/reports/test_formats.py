import csv
import io
import json
import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from quantledger.pipeline.reporting import FORMATS, render
from quantledger.reports.exports import as_csv
from tests.reporting import RECEIPT, altered, metrics, record


def test_each_format_gives_the_same_bytes_in_another_process_and_setting(audited):
    audited.write("matplotlibrc", "font.size: 30\nlines.linewidth: 9\nsvg.hashsalt: other\n")
    script = (
        "from quantledger.cli.main import invoke\n"
        f"for form in {FORMATS}:\n"
        f"    assert invoke(['report', '{RECEIPT}', '--format', form, '-o', form, '--check']) == 0"
    )
    for form in FORMATS:
        audited("report", RECEIPT, "--format", form, "-o", form)
    setting = {"PYTHONHASHSEED": "7", "TZ": "Asia/Tokyo", "LC_ALL": "C", "SOURCE_DATE_EPOCH": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=audited.root, env=setting, check=True)


def test_markdown_loads_no_plotting_or_template_library(audited):
    script = (
        "import sys; from quantledger.cli.main import invoke\n"
        f"assert invoke(['report', '{RECEIPT}', '-o', 'r.md']) == 0\n"
        "assert not {'matplotlib', 'jinja2', 'numpy', 'yaml'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=audited.root, check=True)


def test_json_and_csv_hold_the_recorded_figures_in_full(audited):
    healed = metrics(audited, "quality")["candidates"][1]
    document = audited("report", RECEIPT, "--json").json
    figures = {each["name"]: each for each in document["figures"]}
    table = csv.DictReader(io.StringIO(audited("report", RECEIPT, "--format", "csv").out))
    rows = {row["quantledger figure"]: row for row in table}
    assert document["verdict"] == rows["verdict"]["value"] == "passed"
    assert len(figures) == len(document["figures"])
    for name, part in [
        ("quality.healed.mean_kld", healed),
        ("quality.healed.first.mean_kld", healed["domains"]["first"]),
        ("quality.healed.clean.mean_kld", healed["clean"]),
    ]:
        recorded = {"value": part["mean_kld"]} | part["intervals"]["mean_kld"]
        assert {key: figures[name][key] for key in recorded} == recorded
        assert {key: float(rows[name][key]) for key in recorded} == recorded


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", "  =a", "\uff1da"])
def test_text_is_no_formula_but_a_negative_number_is_a_number(text):
    _, row = csv.reader(io.StringIO(as_csv(["a", "b"], [[text, -1.5, f"\t{text}"]])))
    assert row == [f"'{text}", "-1.5", f"\\t{text}"]


def test_the_hub_reads_the_cards_metadata(audited):
    audited("report", RECEIPT, "--format", "card", "-o", "card.md")
    card = ModelCard.load(audited / "card.md")
    found = {each.metric_type: each for each in card.data.eval_results}
    healed = metrics(audited, "quality")["candidates"][1]
    assert card.data.model_name == "healed.gguf"
    assert len(card.data.eval_results) == 3
    assert found["kl_divergence"].metric_value == pytest.approx(healed["mean_kld"], rel=1e-3)
    assert found["kl_divergence"].dataset_name == "heldout"
    assert "| healed against q4 |" in card.text


def test_a_file_is_replaced_only_by_a_report_of_its_own_kind(done):
    for form in FORMATS:
        done("report", RECEIPT, "--format", form, "-o", form)
        done.write("mine", "mine")
        done("report", RECEIPT, "--format", form, "-o", "mine", status=2)
        done("report", RECEIPT, "--format", form, "-o", RECEIPT, status=2)
    before = {form: done.read(form) for form in FORMATS}
    done.write("data/words.txt", "four words are here\n")
    done("run")
    for form, other in zip(FORMATS, FORMATS[1:] + FORMATS[:1], strict=True):
        done("report", RECEIPT, "--format", other, "-o", form, status=2)
        done("report", RECEIPT, "--format", form, "-o", form)
        assert done.read(form) != before[form]
    done.write("card", done.read("card") + "\nMy own words.\n")
    done("report", RECEIPT, "--format", "card", "-o", "card", status=2)


def test_overrides_and_labels_come_before_any_figure_in_every_format(audited):
    def change(predicate):
        predicate["verdicts"][-1] |= {"outcome": "overridden", "override": "accepted by us"}
        predicate["verdicts"][0]["labels"] = [{"subject": "amendment 1", "text": "made late"}]

    receipt = altered(audited, change)
    for form in FORMATS:
        text = render(receipt, form)
        body = text.partition("## Evaluation")[2] or text
        opening = body[: body.index("mean_kld" if form in ("csv", "json") else "Mean KLD")]
        for words in ("passed, with overrides", "accepted by us", "amendment 1: made late"):
            assert words in opening, form
    metric = ModelCard(render(receipt, "card")).data.eval_results[0]
    assert "passed, with overrides" in metric.metric_name


def test_unknown_calibration_and_an_outside_tool_are_named_beside_the_figure(audited):
    def change(predicate):
        predicate["protocol"]["declared"]["q4"] = {"calibration": ["unknown"]}
        record(predicate, "quality")["metrics"]["measured_by"] = "llama-perplexity"

    receipt = altered(audited, change)
    for form in ("md", "html", "card"):
        assert "healed (calibration unknown)" in render(receipt, form)
        assert "Mean KLD, by llama-perplexity" in render(receipt, form)
    figures = {each["name"]: each for each in json.loads(render(receipt, "json"))["figures"]}
    labels = ["calibration unknown", "llama-perplexity's own figure"]
    assert figures["quality.healed.mean_kld"]["labels"] == labels


def test_no_format_shows_a_stale_figure(audited):
    kld = metrics(audited, "quality")["candidates"][1]["mean_kld"]

    def shown(form):
        text = audited("report", RECEIPT, "--format", form).out
        return any(each in text for each in (f"{kld:.4g}", repr(kld)))

    assert all(map(shown, FORMATS))
    audited.write("heldout/first.txt", "other")
    audited("receipt", "-o", RECEIPT, status=1)
    assert not any(map(shown, FORMATS))
    assert "**Stale:** no figure is shown for quality/" in audited("report", RECEIPT).out


def test_misuse_is_named(done):
    for arguments, cause in [
        (["-o", "r.pdf"], "suffix"),
        (["--format", "htm"], 'Did you mean "html"'),
        (["--check"], "--check needs"),
        (["-o", "r.md", "--artifacts", "."], "go with --check"),
        (["-o", "r.md", "--into", "README.md"], "no -o"),
        (["--json", "--format", "csv"], "--json prints JSON"),
        ([RECEIPT, "--format", "card"], "one receipt"),
        (["--into", "absent.md"], "absent.md"),
    ]:
        assert cause in done("report", RECEIPT, *arguments, status=2).err


def test_a_selection_is_shown_and_figures_follow_an_equivalent_link(audited):
    audited.edit("audit.toml", 'release = ["healed"]', 'release = ["upload"]')
    audited.edit("audit.toml", "[inputs]", '[inputs]\nupload = "upload.gguf"')
    more = '[stages.same]\nkind = "equivalent"\nmodel = "upload"\nmeasured = "healed"\n'
    more += '[stages.best]\nkind = "select"\ndev = "quality"\n'
    audited.write("audit.toml", audited.read("audit.toml") + more)
    shutil.copy(audited / "out/healed.gguf", audited / "upload.gguf")
    audited("run")
    assert re.search(r"\| healed \|.*\| chosen \|", audited.read("out/audit.report.md"))
    card = ModelCard(audited("report", RECEIPT, "--format", "card").out)
    assert card.data.model_name == "upload.gguf"
    assert card.data.eval_results[0].metric_name.endswith("(healed)")
    assert 'the figures of "healed" hold for it' in card.text
