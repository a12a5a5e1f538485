import shutil

from quantledger.reports import changes
from tests.reporting import RECEIPT, altered, metrics, opened, record


def test_a_receipt_does_not_differ_from_itself(audited):
    found = audited("report", RECEIPT, RECEIPT, "--json").json
    assert (found["changes"], found["figures"]) == ([], [])
    assert found["unchanged_figures"] > 100


def test_a_changed_input_and_what_it_did(done):
    shutil.copy(done / RECEIPT, done / "a.json")
    done.write("data/words.txt", "six words are in here now\n")
    done.edit("audit.toml", "max = 10", "max = 5")
    done("run", status=1)
    found = done("report", "a.json", RECEIPT, "--json").json
    changed = {(c["topic"], c["subject"], c["key"]): c["after"] for c in found["changes"]}
    assert ("input", "words", "") in changed
    assert (changed["gate", "short", "max"], changed["gate", "short", ""]) == (5, "failed")
    (words,) = found["figures"]
    assert (words["name"], words["relative_change"], words["behind"]) == (
        "count.words",
        1,
        ["words"],
    )
    assert "count.words  3  6  +100.0%  words" in done("report", "a.json", RECEIPT).out
    for form, text in {"md": "| +100.0% |", "html": "+100.0%", "csv": '"count.words",3'}.items():
        done("report", "a.json", RECEIPT, "-o", f"changes.{form}")
        assert text in done.read(f"changes.{form}")


def test_a_change_is_laid_only_at_the_figures_behind_it(audited):
    before = metrics(audited, "quality")["candidates"]

    def change(predicate):
        for holder in (*predicate["protocol"]["steps"], *predicate["records"]):
            if holder["kind"] == "heal-tensors":
                holder["config"]["tokens"] = 1
        record(predicate, "quality/score/q4")["environment"]["cpu"] = "another"
        for each in record(predicate, "quality")["metrics"]["candidates"]:
            each["mean_kld"] *= 2

    found = changes.compare(opened(audited).predicate, altered(audited, change).predicate)
    moved = {each.name: each for each in found.moved}
    assert moved["quality.healed.mean_kld"].behind == ["healed/tensors.tokens"]
    assert moved["quality.q4.mean_kld"].behind == ["environment"]
    assert moved["quality.q4.mean_kld"].before.value == before[0]["mean_kld"]
    assert moved["quality.q4.mean_kld"].labels == []


def test_figures_on_other_text_are_not_comparable(audited):
    shutil.copy(audited / RECEIPT, audited / "a.json")
    (audited / "heldout/second.txt").unlink()
    audited("run", status=None)
    figures = {f["name"]: f for f in audited("report", "a.json", RECEIPT, "--json").json["figures"]}
    kld = figures["quality.healed.mean_kld"]
    assert (kld["behind"], kld["relative_change"]) == (["heldout"], None)
    assert "not comparable" in kld["labels"][0]
    assert figures["quality.healed.second.mean_kld"]["after"] is None
