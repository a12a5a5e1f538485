"""One test for each thing that `verify` refuses in a receipt, with no file to check."""

import base64
import json

import pytest

from quantledger.errors import BadInput, Refused
from quantledger.ledger.signing import generate_keys
from quantledger.pipeline.envelopes import SigningKey, is_envelope
from quantledger.pipeline.receipts import TOOL
from quantledger.pipeline.verify import Demands, sound_receipt, verify
from quantledger.schemas.lock import Arm, Lock
from quantledger.schemas.protocol import Provenance
from tests.forgery import rehash, rewrite, statement
from tests.gates.simulator import GATE, findings, refusals

OTHER = "c" * 64


@pytest.fixture
def sim(sim):
    sim.run("q4", "quantize", weights="base")
    sim.run("count", data="q4", metrics={"words": 3})
    sim.gate("threshold", "short", metric="count.words", max=10)
    sim.release = ["q4"]
    return sim


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receipt.json"


@pytest.fixture
def forged(sim, path):
    """What is refused after an edit of the predicate, with the receipt's own digest made anew."""

    def forge(change, *, rehashed=False):
        def edit(content):
            change(content["predicate"])
            if rehashed:
                rehash(content["predicate"])

        rewrite(sim.receipt(path), edit)
        return refusals(verify(path, Demands()))

    return forge


def edit_envelope(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return path


def test_a_sound_receipt_says_what_was_and_was_not_checked(sim, path):
    found = verify(sim.receipt(path), Demands())
    assert found.passed
    assert findings(found) == {
        "content": ["passed", "It follows the schema and its own digest."],
        "chain": ["passed", "Its 2 records match their hashes, keys and neighbours."],
        "links": ["passed", "Outputs and inputs link up as shown."],
        "verdicts": ["passed", "Judged again, they are the same."],
        "signature": [
            "unchecked",
            "It is not signed, and authorship was not checked; give --key NAME.pub.",
        ],
        "files": ["unchecked", "No file was checked; give --artifacts DIR."],
    }
    assert [gate.name for gate in found.gates] == ["fresh", "bound", "disjoint", "short"]
    assert found.receipt == sound_receipt(path)


def test_a_sound_receipt_of_stale_evidence_does_not_pass_and_can_be_reported(sim, path):
    sim.file("base", "other")
    found = verify(sim.receipt(path), Demands())
    assert not found.passed
    assert refusals(found) == {}
    assert sound_receipt(path).predicate.verdicts[0].outcome == "failed"


def test_a_receipt_that_releases_nothing_attests_the_plan(sim, path):
    sim.release = []
    assert verify(sim.receipt(path), Demands()).passed
    assert [subject["name"] for subject in statement(path)["subject"]] == ["plan"]


def test_a_file_that_is_released_under_two_names_is_one_subject(sim, path):
    sim.file("alias", "q4", path="q4")
    sim.release = ["q4", "alias"]
    assert verify(sim.receipt(path), Demands()).passed
    assert [subject["name"] for subject in statement(path)["subject"]] == ["q4"]


def test_a_careless_edit(sim, path):
    rewrite(sim.receipt(path), lambda s: s["predicate"].update(tool="other"), reseal=False)
    reason = "It was edited: its content does not match its own digest."
    found = verify(path, Demands())
    assert (refusals(found), found.passed, found.receipt) == ({"content": [reason]}, False, None)
    with pytest.raises(Refused) as refusal:
        sound_receipt(path)
    assert str(refusal.value) == f"{path} fails its check of content. {reason}"


def test_a_forgery_is_not_handed_on_to_be_reported(sim, path):
    rewrite(sim.receipt(path), lambda s: s["predicate"]["records"][1]["metrics"].update(words=2))
    with pytest.raises(Refused) as refusal:
        sound_receipt(path)
    assert str(refusal.value) == f"{path} fails its check of chain. Record 2 was edited."


def test_only_an_envelope_is_taken_for_an_earlier_receipt(sim, path):
    assert is_envelope(sim.receipt(path))
    assert not is_envelope(edit_envelope(path, payload="!"))
    assert not is_envelope(edit_envelope(path, payloadType="text/plain"))


def test_json_that_is_no_envelope(path):
    path.write_text('{"payloadType": "application/vnd.in-toto+json", "signatures": []}')
    with pytest.raises(BadInput, match='is not a receipt: the key "payload" is missing'):
        verify(path, Demands())


@pytest.mark.parametrize("fields", [{"payload": "e30!!!!="}, {"signatures": [{"sig": "!!!!"}]}])
def test_an_envelope_that_is_not_base64(sim, path, fields):
    found = verify(edit_envelope(sim.receipt(path), **fields), Demands())
    assert refusals(found) == {
        "content": [f"{path} is damaged: its payload or a signature is not base64."]
    }


@pytest.mark.parametrize("spaces", [0, 1, 2])
def test_a_payload_in_the_other_alphabet_and_without_padding(sim, path, spaces):
    sim.settings = {"text": "???>>>???>>>"}
    payload = json.dumps(statement(sim.receipt(path))).encode() + b" " * spaces
    encoded = base64.urlsafe_b64encode(payload).decode().rstrip("=")
    assert {"-", "_"} <= set(encoded)
    assert verify(edit_envelope(path, payload=encoded), Demands()).passed


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"{", "Its payload is not valid JSON"),
        (b"[]", f"Its kind, None, is not one that {TOOL} knows."),
        (b'{"predicateType": "%b"}' % (b"x" * 99), f"Its kind, {'x' * 80}, is not one"),
    ],
)
def test_a_payload_that_is_no_statement_of_ours(sim, path, payload, reason):
    edit_envelope(sim.receipt(path), payload=base64.b64encode(payload).decode())
    assert refusals(verify(path, Demands()))["content"][0].startswith(reason)


def test_a_field_that_the_schema_lacks(forged):
    (reason,) = forged(lambda p: p.update(surprise=1))["content"]
    assert reason.startswith('It does not follow the schema: predicate: unknown key "surprise"')


@pytest.mark.parametrize("change", [{"name": "q8"}, {"digest": {"sha256": OTHER}}])
def test_a_subject_that_is_not_the_release_file(sim, path, change):
    rewrite(sim.receipt(path), lambda s: s["subject"][0].update(change))
    assert refusals(verify(path, Demands())) == {
        "content": ["Its subjects are not its release files."]
    }


def test_a_file_swapped_within_a_folder(sim, forged):
    sim.folder("texts", {"a": "1"})
    assert forged(lambda p: None) == {}
    assert forged(lambda p: p["artifacts"]["texts"]["members"][0].update(sha256=OTHER)) == {
        "content": ['The files of "texts" do not add up to its digest.']
    }


def test_an_edited_record(forged):
    assert forged(lambda p: p["records"][1]["metrics"].update(words=2)) == {
        "chain": ["Record 2 was edited."]
    }


def test_a_record_whose_key_is_of_another_environment(forged):
    def move(predicate):
        predicate["records"][1]["environment"]["identity"]["hardware"] = "other"

    assert forged(move, rehashed=True) == {
        "chain": ["The key of record 2 is not that of its config and inputs."]
    }


@pytest.mark.parametrize("number", [1, 2])
def test_a_record_that_does_not_follow_its_neighbour(forged, number):
    assert forged(lambda p: p["records"][number - 1].update(previous=OTHER), rehashed=True) == {
        "chain": [f"Record {number} does not follow record {number - 1}."]
    }


def test_two_records_with_one_number(forged):
    found = forged(lambda p: p["records"][1].update(number=1), rehashed=True)
    assert found["chain"][0] == "Two records have the same number."


def test_gaps_and_a_later_head_are_no_fault(sim, forged):
    sim.record("count", metrics={"words": 3})
    sim.record("count", metrics={"words": 3})
    assert forged(lambda p: p.update(head={"number": 9, "hash": OTHER})) == {}


def test_imported_records_are_no_part_of_the_chain(sim, forged):
    sim.record("count", metrics={"words": 3}, origin="laptop")
    assert forged(lambda p: None) == {}
    sim.record("q4", origin="server")
    assert forged(lambda p: p.update(head=None)) == {}


@pytest.mark.parametrize("head", [None, {"number": 1, "hash": OTHER}])
def test_a_record_beyond_the_head(forged, head):
    assert forged(lambda p: p.update(head=head)) == {
        "chain": ["It holds a record that is newer than the ledger's head."]
    }


def test_another_record_as_the_head(forged):
    assert forged(lambda p: p["head"].update(hash=OTHER)) == {
        "chain": ["Record 2 is not the ledger's head that it names."]
    }


@pytest.mark.parametrize(
    "remove", [lambda p: p["records"].pop(), lambda p: p["evidence"].pop("q4")]
)
def test_a_record_that_is_cited_and_absent_or_present_and_not_cited(forged, remove):
    assert forged(remove)["chain"] == [
        "The records that it holds are not those that its stages cite."
    ]


@pytest.mark.parametrize("twice", [{"name": "q4"}, {"outputs": {"output": "q4"}}])
def test_two_steps_or_outputs_with_one_name(forged, twice):
    assert (
        '"q4" is there twice.' in forged(lambda p: p["protocol"]["steps"][1].update(twice))["links"]
    )


def test_a_stale_stage_that_is_shown_as_fresh(forged):
    assert forged(lambda p: p["artifacts"]["base"].update(sha256=OTHER))["links"] == [
        'q4 is shown as fresh, but its input "base" changed.',
        'count is shown as fresh, but the stage "q4" before it is stale.',
    ]


def test_a_verdict_that_its_records_do_not_bear_out(forged):
    assert forged(lambda p: p["records"][1]["metrics"].update(words=99), rehashed=True) == {
        "verdicts": [
            'It says that "short" passed, but by its records that gate failed, with 0 labels:'
            " count.words is 99; the most allowed is 10."
        ]
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda verdicts: verdicts.pop(),
        lambda verdicts: verdicts.insert(0, verdicts[0] | {"outcome": "failed"}),
    ],
)
def test_a_verdict_too_few_or_too_many(forged, change):
    assert forged(lambda p: change(p["verdicts"])) == {
        "verdicts": ["Its verdicts are not one for each of its gates."]
    }


def test_a_label_that_was_taken_out(sim, forged):
    sim.scorings = {"wiki": 5}
    assert forged(lambda p: None) == {}
    assert "with 1 labels" in forged(lambda p: p["verdicts"][1]["labels"].clear())["verdicts"][0]


def test_an_override_with_another_reason(sim, forged):
    sim.gate("threshold", "short", metric="count.words", max=1, override="careless")
    assert list(forged(lambda p: p["verdicts"][3].update(override="careful"))) == ["verdicts"]


def test_reasons_may_be_worded_as_another_version_would(forged):
    assert forged(lambda p: p["verdicts"][3].update(reasons=["Few enough."])) == {}


def keys(folder, name):
    private, public = folder / f"{name}.key", folder / f"{name}.pub"
    key_id = generate_keys(private, public)
    return SigningKey(private.read_bytes(), name), public, key_id


def test_a_signature_is_checked_only_with_a_key(sim, path):
    private, public, key_id = keys(path.parent, "mine")
    sim.receipt(path, private)
    assert findings(verify(path, Demands(key=public)))["signature"] == [
        "passed",
        f"Signed with the key in {public} ({key_id[:16]}).",
    ]
    assert findings(verify(path, Demands()))["signature"] == [
        "unchecked",
        "It is signed, and authorship was not checked; give --key NAME.pub.",
    ]


def test_no_signature_or_that_of_another_key(sim, path):
    demands = Demands(key=keys(path.parent, "mine")[1])
    assert refusals(verify(sim.receipt(path), demands)) == {"signature": ["It is not signed."]}
    sim.receipt(path, keys(path.parent, "theirs")[0])
    assert "was not signed with the key" in refusals(verify(path, demands))["signature"][0]


def test_a_key_that_cannot_sign_is_named(sim, path):
    with pytest.raises(BadInput, match="mine is not a private key"):
        sim.receipt(path, SigningKey(b"", "mine"))


def lock(**pins):
    frozen = {"time": "2026-01-01", "reason": None, "after_results": False, "changes": []}
    return Lock(format=1, pins=pins, commit=None, committed=[], history=[frozen])


def arm(changes=("*",), **pins):
    return Arm(original="first.toml", changes=changes, lock=lock(**pins), reused=[])


def against_plan(sim, path, **changes):
    planned = sim.protocol.model_copy(update=changes)
    return findings(verify(sim.receipt(path), Demands(plan=planned)))["plan"]


MATCHES = ["passed", "Its gates and stages are the plan's."]
STRICTER = GATE.validate_python({"kind": "threshold", "metric": "count.words", "max": 5})


@pytest.mark.parametrize(
    ("changes", "reasons"),
    [
        ({"gates": {"short": STRICTER}}, ['The gate "short" is not as the plan has it.']),
        (
            {"gates": {"brief": STRICTER}},
            [f'The gate "{name}" is not as the plan has it.' for name in ("brief", "short")],
        ),
        (
            {"steps": []},
            [f'The stage "{name}" is not as the plan has it.' for name in ("count", "q4")],
        ),
        ({"settings": {"inputs.base.path": "b"}}, ['inputs.base.path was "b" and is now not set.']),
        ({"lock": lock()}, ["It was not made under the plan's lock file."]),
        ({"arm": arm()}, ["It is not matched to the same original as the plan is."]),
        (
            {"declared": {"base": Provenance(calibration=["unknown"])}},
            ['What it declares of "base" is not what the plan does.'],
        ),
        ({"release": ["q4", "base"]}, ["Its release files are not the plan's."]),
    ],
)
def test_a_receipt_of_another_plan(sim, path, changes, reasons):
    assert against_plan(sim, path) == MATCHES
    assert against_plan(sim, path, **changes) == ["failed", *reasons]


@pytest.mark.parametrize("change", [{"kind": "heal"}, {"chosen": {"a": 1}}, {"names": {"a": "b"}}])
def test_a_stage_that_the_plan_has_otherwise(sim, path, change):
    steps = [sim.steps["q4"].model_copy(update=change), sim.steps["count"]]
    reason = 'The stage "q4" is not as the plan has it.'
    assert against_plan(sim, path, steps=steps) == ["failed", reason]


def test_a_receipt_under_the_plans_lock_or_under_one_that_the_verifier_lacks(sim, path):
    sim.lock = lock()
    assert against_plan(sim, path) == against_plan(sim, path, lock=None) == MATCHES


def test_an_arm_is_compared_by_its_settings_and_a_plan_by_its_steps(sim, path):
    settings = {"gates.short.max": 1, "release": [], "stages.q4.type": "Q8_0"}
    assert against_plan(sim, path, settings=settings) == MATCHES
    sim.arm = arm()
    assert against_plan(sim, path, steps=[]) == MATCHES
    outcome, *reasons = against_plan(sim, path, settings=settings)
    assert (outcome, [reason.split()[0] for reason in reasons]) == ("failed", list(settings))


@pytest.mark.parametrize("other", [arm(a=1), arm(["gates"]), None])
def test_an_arm_of_another_original_or_with_other_changes(sim, path, other):
    sim.arm = arm()
    reason = "It is not matched to the same original as the plan is."
    assert against_plan(sim, path, arm=other) == ["failed", reason]
