import base64
import json
import shutil
import stat
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement

from quantledger.ledger.keys import key_of, recipe_of
from quantledger.schemas.record import Record
from tests.cli_runner import Project
from tests.forgery import rehash, rewrite, statement

RECEIPT = "out/audit.receipt.json"
SCHEMAS = Path(__file__).parents[2] / "schemas"


def failed(project, *options, receipt=RECEIPT):
    (found,) = project("verify", receipt, "--json", *options, status=1).json["receipts"]
    return {
        c["name"]: " ".join(c["details"])
        for c in found["checks"] + found["gates"]
        if c["outcome"] == "failed"
    }


def test_a_stranger_needs_only_the_receipt(done, tmp_path):
    stranger = Project(tmp_path / "stranger")
    shutil.copy(done / RECEIPT, stranger / "r.json")
    shown = stranger("verify", "r.json").out
    assert "authorship was not checked" in shown
    assert "No file was checked" in shown
    assert [path.name for path in stranger.root.iterdir()] == ["r.json"]


def test_it_is_an_in_toto_statement_and_follows_the_published_schemas(done):
    content = statement(done / RECEIPT)
    Statement.copy_from_pb(json_format.ParseDict(content, statement_pb2.Statement())).validate()
    assert [subject["name"] for subject in content["subject"]] == ["out/count.txt"]
    for name, document in (("receipt", content), ("envelope", json.loads(done.read(RECEIPT)))):
        jsonschema.validate(document, json.loads((SCHEMAS / f"{name}.schema.json").read_text()))


def test_a_receipt_holds_only_the_records_that_it_uses(done):
    done("exec", "--", "true")
    done.write("data/words.txt", "ONE two three\n")
    done("run")
    predicate = statement(done / RECEIPT)["predicate"]
    assert [record["number"] for record in predicate["records"]] == [2, 4]
    done("verify", RECEIPT)


def test_a_sound_receipt_of_a_failed_audit_exits_1(done):
    done.edit("audit.toml", "max = 10", "max = 2")
    done("run", status=1)
    assert list(failed(done)) == ["short"]


def test_a_sound_receipt_of_stale_evidence_exits_1(done):
    done.write("data/words.txt", "other\n")
    done("receipt", "-o", "r.json", status=1)
    assert list(failed(done, receipt="r.json")) == ["fresh", "short"]


def test_any_careless_edit_shows(done):
    rewrite(done / RECEIPT, lambda s: s["predicate"].update(tool="other"), reseal=False)
    assert "was edited" in failed(done)["content"]
    done("report", RECEIPT, "-o", "r.md", status=1)


def edit_a_metric(content):
    content["predicate"]["records"][1]["metrics"]["words"] = 2


def raise_a_metric_and_rehash(content):
    content["predicate"]["records"][1]["metrics"]["words"] = 99
    rehash(content["predicate"])


def change_an_input_and_rehash(content):
    content["predicate"]["records"][1]["inputs"]["inputs[0]"]["sha256"] = "a" * 64
    rehash(content["predicate"])


def measure_another_file(content):
    change_an_input_and_rehash(content)
    stored = content["predicate"]["records"][1]
    record = Record.model_validate(stored)
    stored["key"] = key_of(recipe_of(record, record.inputs), record.environment.identity)
    rehash(content["predicate"])


def break_the_chain(content):
    content["predicate"]["records"][1]["previous"] = "b" * 64
    rehash(content["predicate"])


def swap_the_release(content):
    content["subject"][0]["digest"]["sha256"] = "c" * 64
    content["predicate"]["artifacts"]["count"]["sha256"] = "c" * 64


FORGERIES = [
    (edit_a_metric, "chain", "Record 2 was edited"),
    (raise_a_metric_and_rehash, "verdicts", '"short" passed, but by its records that gate failed'),
    (change_an_input_and_rehash, "chain", "The key of record 2"),
    (measure_another_file, "links", 'its input "upper" changed'),
    (break_the_chain, "chain", "does not follow"),
    (swap_the_release, "links", 'its output "count" changed'),
    (lambda s: s["subject"][0]["digest"].update(sha256="c" * 64), "content", "subjects"),
    (lambda s: s["predicate"]["records"].pop(0), "chain", "not those that its stages cite"),
    (lambda s: s["predicate"]["verdicts"].pop(), "verdicts", "not one for each"),
    (lambda s: s["predicate"]["head"].update(number=1), "chain", "newer than"),
    (lambda s: s["predicate"]["head"].update(hash="d" * 64), "chain", "not the ledger's head"),
    (lambda s: s["predicate"]["protocol"].update(steps=[]), "verdicts", "nothing to judge"),
    (lambda s: s["predicate"].update(surprise=1), "content", 'unknown key "surprise"'),
    (lambda s: s["predicate"]["artifacts"]["words"].update(path="../x"), "content", "outside"),
    (lambda s: s["predicate"]["artifacts"]["words"].update(path="/x"), "content", "outside"),
]


@pytest.mark.parametrize(("forge", "check", "message"), FORGERIES)
def test_a_forgery_with_a_recomputed_digest_shows(done, forge, check, message):
    rewrite(done / RECEIPT, forge)
    assert message in failed(done)[check]


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"payload": "", "payload": ""}', "[" * 100_000, '{"payloadType": NaN}']
)
def test_what_is_no_receipt_is_bad_input(project, text):
    project.write("r.json", text)
    assert "r.json" in project("verify", "r.json", status=2).err


def test_a_receipt_as_windows_or_another_dsse_tool_saves_it(done):
    envelope = json.loads(done.read(RECEIPT))
    envelope["payload"] = base64.urlsafe_b64encode(base64.b64decode(envelope["payload"])).decode()
    (done / RECEIPT).write_text(json.dumps(envelope, indent=1), "utf-8-sig", newline="\r\n")
    done("verify", RECEIPT)


def test_artifacts_are_hashed_again_and_the_unchecked_ones_named(done):
    (done / "data/words.txt").unlink()
    assert "not checked: data/words.txt" in done("verify", RECEIPT, "--artifacts", ".").out
    done.write("out/upper.txt", "other")
    assert "out/upper.txt is sha256:" in failed(done, "--artifacts", ".")["files"]


def test_verify_does_not_believe_the_cache(done):
    import sqlite3

    from quantledger.ledger.cache import stamp

    path = done.write("out/count.txt", "9\n")
    digest = statement(done / RECEIPT)["subject"][0]["digest"]["sha256"]
    with sqlite3.connect(done / ".quantledger/cache.sqlite") as cache:
        cache.execute("REPLACE INTO digests VALUES (?, ?, ?, '')", (*stamp(path.stat()), digest))
    done("gate")
    assert "files" in failed(done, "--artifacts", ".")


def test_the_release_file_must_be_among_those_checked(done):
    (done / "download").mkdir()
    assert (
        "release file out/count.txt could not be checked"
        in failed(done, "--artifacts", "download")["files"]
    )
    shutil.copy(done / "out/count.txt", done / "download/Published.txt")
    assert "found as Published.txt" in done("verify", RECEIPT, "--artifacts", "download").out


def test_a_link_out_of_the_artifacts_folder_is_not_followed(done):
    (done / "download").mkdir()
    (done / "download/out").symlink_to(done / "out")
    assert "could not be checked" in failed(done, "--artifacts", "download")["files"]


def test_a_snapshot_in_the_hubs_cache_can_be_checked(done):
    blob = done.write("hub/models--a--b/blobs/1", done.read("out/count.txt"))
    snapshot = done / "hub/models--a--b/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "count.txt").symlink_to(blob)
    done("verify", RECEIPT, "--artifacts", snapshot)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max = 10", "max = 5", 'gate "short"'),
        (
            "max = 10",
            'max = 10\n[gates.more]\nkind="threshold"\nmetric="count.words"\nmin=1',
            'gate "more"',
        ),
        ("wc -w", "wc -l", 'stage "count"'),
        ("data/words.txt", "hf://owner/official/words.txt", "inputs.words.path"),
        ("[inputs]", 'release = "upper"\n[inputs]', "release files"),
    ],
)
def test_plan_refuses_a_receipt_of_another_plan(done, old, new, message):
    done("verify", RECEIPT, "--plan", "audit.toml")
    done.edit("audit.toml", old, new)
    assert message in failed(done, "--plan", "audit.toml")["plan"]


@pytest.fixture
def signed(done):
    done("keygen", "mine")
    done("receipt", "-o", "signed.json", "--sign", "mine.key")
    return done


def test_a_private_key_is_private_and_never_replaced(signed):
    key = signed.read("mine.key")
    assert stat.S_IMODE((signed / "mine.key").stat().st_mode) == 0o600
    signed("keygen", "mine", status=2)
    assert signed.read("mine.key") == key


def test_the_signature_is_plain_dsse(signed):
    envelope = json.loads(signed.read("signed.json"))
    payload = base64.b64decode(envelope["payload"])
    message = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(payload), payload)
    public = load_pem_public_key((signed / "mine.pub").read_bytes())
    public.verify(base64.b64decode(envelope["signatures"][0]["sig"]), message)
    assert "Signed with the key" in signed("verify", "signed.json", "--key", "mine.pub").out


def test_a_key_refuses_unsigned_otherwise_signed_and_altered_receipts(signed):
    signed("keygen", "theirs")
    assert "not signed" in failed(signed, "--key", "mine.pub")["signature"]
    assert list(failed(signed, "--key", "theirs.pub", receipt="signed.json")) == ["signature"]
    rewrite(signed / "signed.json", lambda content: None)
    assert list(failed(signed, "--key", "mine.pub", receipt="signed.json")) == ["signature"]


def test_the_wrong_half_of_a_key_is_bad_input(signed):
    assert "not a public key" in signed("verify", "signed.json", "--key", "mine.key", status=2).err
    assert (
        "not a private key" in signed("receipt", "-o", "r.json", "--sign", "mine.pub", status=2).err
    )


def test_signing_with_a_key_from_the_environment(signed, monkeypatch):
    monkeypatch.setenv("QUANTLEDGER_SIGNING_KEY", signed.read("mine.key"))
    signed("receipt", "-o", "ci.json")
    signed("verify", "ci.json", "--key", "mine.pub")
    monkeypatch.setenv("QUANTLEDGER_SIGNING_KEY", "")
    signed("receipt", "-o", "ci.json", status=2)


def test_a_detached_signature_of_a_model_file(signed):
    signed("sign", "out/upper.txt", "--key", "mine.key")
    signed("verify", "out/upper.txt.sig", "--key", "mine.pub")
    signed("verify", "out/upper.txt.sig", status=2)
    signed.write("out/upper.txt", "other")
    assert list(failed(signed, "--key", "mine.pub", receipt="out/upper.txt.sig")) == ["files"]


def test_verifying_and_reporting_execute_nothing(done):
    done("verify", RECEIPT, "--artifacts", ".", "--plan", "audit.toml")
    done("report", RECEIPT, "-o", "r.md")
    assert done.runs() == []


@pytest.mark.parametrize("command", [["gate"], ["verify", RECEIPT]])
def test_junit_annotations_and_step_summary(done, monkeypatch, command):
    done.edit("audit.toml", "max = 10", "max = 2")
    done("run", status=1)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(done / "summary.md"))
    result = done(*command, "--junit", "junit.xml", "--json", status=1)
    assert result.json["passed"] is False
    cases = ElementTree.parse(done / "junit.xml").iter("testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == ["short"]
    assert result.err.startswith("::error title=")
    assert "| short | failed | count.words is 3" in done.read("summary.md")


def test_shards_that_swap_names_do_not_verify(project):
    first, second = (f"m-0000{number}-of-00002.gguf" for number in (1, 2))
    project.plan(f"""
        [stages.s]
        kind = "command"
        argv = ["sh", "-c", "echo 1 > {first}; echo 2 > {second}"]
        outputs = ["{first}"]
    """)
    project("run")
    project.write("download/x-00001-of-00002.gguf", "2\n")
    project.write("download/x-00002-of-00002.gguf", "1\n")
    assert "could not be checked" in failed(project, "--artifacts", "download")["files"]


def test_a_file_added_to_a_released_or_signed_folder_shows(project):
    project.plan(
        'stages.s = { kind="command", argv=["sh", "-c", "mkdir m; echo > m/a"], outputs="m" }'
    )
    project("run")
    project("keygen", "k")
    project("sign", "m", "--key", "k.key")
    project("verify", RECEIPT, "m.sig", "--artifacts", ".", status=2)
    project("verify", "m.sig", "--key", "k.pub")
    project.write("m/modeling.py", "added")
    assert "m/modeling.py" in failed(project, "--artifacts", ".")["files"]
    assert "m/modeling.py" in failed(project, "--key", "k.pub", receipt="m.sig")["files"]


def test_a_file_that_is_only_measured_is_still_released(done):
    done.edit(
        "audit.toml",
        ' | tee out/count.txt"]\ninputs = ["upper"]\noutputs = ["out/count.txt"]',
        '"]\ninputs = ["upper"]',
    )
    done("run")
    assert [subject["name"] for subject in statement(done / RECEIPT)["subject"]] == [
        "out/upper.txt"
    ]
