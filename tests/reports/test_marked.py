import pytest
from huggingface_hub import ModelCard

from quantledger.errors import BadInput, Refused
from quantledger.reports.marked import fill
from tests.reporting import RECEIPT, altered, metrics, opened

END = "<!-- /quantledger -->"
WORDS = f"It has <!-- quantledger count.words -->?{END} words.\n"


def test_figures_in_a_sentence(audited):
    found, predicate = metrics(audited, "quality"), opened(audited).predicate
    healed = found["candidates"][1]
    pair = next(each for each in found["pairs"] if each["baseline"] == "q4")["metrics"]["mean_kld"]
    span = pair["ratio_interval"]
    for request, expected in {
        "quality.healed.mean_kld": f"{healed['mean_kld']:.4g}",
        "quality.healed.top1_agreement as .1%": f"{healed['top1_agreement']:.1%}",
        "quality.healed-vs-q4.mean_kld.reduction as .0% with interval": (
            f"{1 - pair['ratio']:.0%} \\[{1 - span['high']:.0%}, {1 - span['low']:.0%}\\]"
        ),
        "healed.file.bytes": f"{(audited / 'out/healed.gguf').stat().st_size:,}",
        "q4.usage.peak_memory as size": "MiB",
        "verdict": "passed",
    }.items():
        text = fill(f"Is <!-- quantledger {request} -->{END}.", predicate, "f")
        assert text.endswith(f"{expected}{END}.")


def test_a_figure_keeps_its_label(audited):
    def change(predicate):
        predicate["protocol"]["declared"]["q4"] = {"calibration": ["unknown"]}

    text = f"Is <!-- quantledger quality.q4.mean_kld -->{END}"
    assert f"(calibration unknown){END}" in fill(text, altered(audited, change).predicate, "f")


def test_only_marked_text_changes(done):
    def document(value, region):
        return (
            b"\xef\xbb\xbf# Caf\xe9\r\nA unix line\n"
            + f"`{WORDS.strip()}`\r\n````\r\n```\r\n{WORDS}````\r\n".encode()
            + f"Other: <!-- quantledger:big count.words -->9{END}\r\n".encode()
            + WORDS.replace("?", value).encode()
            + f"<!--quantledger other figures-->{region}{END}\r\nno final newline".encode()
        )

    real = done / "real.md"
    real.write_bytes(document("?", "\r\nold\r\n"))
    real.chmod(0o640)
    (done / "README.md").symlink_to("real.md")
    assert "Updated" in done("report", RECEIPT, "--into", "README.md").out
    table = "| Figure | Value | Source |\n| --- | --- | --- |\n"
    table += "| count.words | 3 | printed by its command |"
    assert real.read_bytes() == document("3", f"\n\n{table}\n\n".replace("\n", "\r\n"))
    assert real.stat().st_mode & 0o777 == 0o640
    assert "up to date" in done("report", RECEIPT, "--into", "README.md").out
    done("report", RECEIPT, "--into", "README.md", "--tag", "big")
    assert b"big count.words -->3<" in real.read_bytes()


def test_a_model_card_keeps_its_owners_metadata(audited):
    front = "---\nlicense: mit\n# quantledger model-index\n# /quantledger\ntags: [gguf]\n---\n"
    audited.write("README.md", f"{front}# Mine\n\n<!-- quantledger card -->\n{END}\n")
    audited("report", RECEIPT, "--into", "README.md")
    audited("report", RECEIPT, "--into", "README.md", "--check")
    card = ModelCard.load(audited / "README.md")
    assert (card.data.license, card.data.tags, len(card.data.eval_results)) == ("mit", ["gguf"], 3)
    assert card.text.startswith("# Mine")


def test_bad_markers_name_their_line(done):
    predicate = opened(done).predicate
    for text, cause in {
        "nothing": "no marked text",
        f"\n{END}": "line 2: this marker closes nothing",
        f"\n\n<!-- quantledger gates -->\nmy text\n{WORDS}": "line 3: no <!-- /quantledger",
        WORDS.replace("words -", "word -"): 'line 1: .* Did you mean "count.words"',
        WORDS.replace("words -", "words as 9999999999d -"): "not a format",
    }.items():
        with pytest.raises(BadInput, match=cause):
            fill(text, predicate, "f")
    with pytest.raises(Refused, match="no interval"):
        fill(WORDS.replace("words -", "words with interval -"), predicate, "f")


def test_a_stale_figure_is_refused(done):
    done.write("README.md", WORDS)
    done.write("data/words.txt", "other\n")
    done("receipt", "-o", "r.json", status=1)
    assert "is stale" in done("report", "r.json", "--into", "README.md", status=1).err
    assert done.read("README.md") == WORDS


def test_check_fails_on_drift_and_whenever_verify_would(done):
    check = ["report", RECEIPT, "--into", "README.md", "--check"]
    done.write("README.md", WORDS)
    assert f"+{WORDS.replace('?', '3')}" in done(*check, status=1).err
    assert done.read("README.md") == WORDS
    done(*check[:-1])
    assert done(*check, "--artifacts", ".", "--plan", "audit.toml", "--json").json["passed"]

    done("keygen", "mine")
    assert "signature" in done(*check, "--key", "mine.pub", status=1).err
    done.write("out/count.txt", "4\n")
    assert "out/count.txt" in done(*check, "--artifacts", ".", status=1).err
    done.edit("audit.toml", "max = 10", "max = 2")
    assert "plan:" in done(*check, "--plan", "audit.toml", status=1).err
    (done / "out/count.txt").unlink()
    done("run", status=1)
    assert "short:" in done(*check, status=1).err


def test_check_says_when_only_line_endings_differ(done):
    report = done / "out/audit.report.md"
    report.write_bytes(report.read_bytes().replace(b"\n", b"\r\n"))
    assert "line endings" in done("report", RECEIPT, "-o", report, "--check", status=1).err


def test_code_is_what_markdown_takes_for_code(done):
    predicate, filled = opened(done).predicate, WORDS.replace("?", "3")
    for example in (
        "1. ```sh\n   pip install x\n   ```\n\n",
        f"Open with\n\n    <!-- quantledger gates -->\n\nMy paragraph.\n\n    {END}\n\n",
        f"```text\n```md\n{WORDS}```\n",
        f"> ~~~\n> {WORDS}\n",
        f"\ufeff```\n{WORDS}```\n",
        f"A span `over\n{WORDS}two lines`.\n\n",
    ):
        assert fill(example + WORDS, predicate, "f") == example + filled


def test_a_marker_is_filled_or_refused_and_never_skipped(done):
    predicate = opened(done).predicate
    wrapped = "It has <!-- quantledger\ncount.words -->?<!--\n/quantledger --> words."
    assert fill(wrapped, predicate, "f") == wrapped.replace("?", "3")
    for broken in ("quantledger verdict ->", "Quantledger verdict -->", "quantledger.verdict -->"):
        with pytest.raises(BadInput, match="line 2: this marker is neither"):
            fill(f"{WORDS}Is <!-- {broken}failed{END}", predicate, "f")
