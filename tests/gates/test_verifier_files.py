"""One test for each thing that `verify --artifacts` refuses, and for detached signatures."""

from dataclasses import replace

import pytest
from huggingface_hub import constants

from quantledger.errors import BadInput
from quantledger.ledger.signing import generate_keys
from quantledger.pipeline.envelopes import SigningKey
from quantledger.pipeline.file_checks import Wanted, folder_digests
from quantledger.pipeline.receipts import sign_file
from quantledger.pipeline.verify import Demands, sound_receipt, verify
from tests.fake_hub import REPO, serving
from tests.gates.simulator import findings, refusals, sha256

MATCHING = "Matching, hashed again from their bytes: {}."
UNCHECKED = "Not there, so not checked: {}."
NO_DIGEST = "The release file out/q4.gguf could not be checked: {} q4.gguf."


@pytest.fixture
def sim(sim):
    sim.file("q4", path="out/q4.gguf")
    sim.run("q4", "quantize", weights="base")
    sim.run("logits", reference="base", private=True)
    sim.release = ["q4"]
    return sim


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"


@pytest.fixture
def checked(sim, tmp_path, folder):
    def check(contents=None, where=folder):
        write(where, contents or {})
        receipt = sim.receipt(tmp_path / "receipt.json")
        return findings(verify(receipt, Demands(artifacts=str(where))))["files"]

    return check


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def absent(name, folder):
    return f"The release file {name} could not be checked: it is not in {folder}."


def test_files_are_hashed_and_those_in_the_workspace_are_not_looked_for(checked):
    contents = {"base.gguf": "base", "out/q4.gguf": "q4", "q4.gguf": "old", "logits": "other"}
    assert checked(contents) == ["passed", MATCHING.format("base.gguf, out/q4.gguf")]


def test_a_private_output_that_is_released_is_looked_for(sim, checked, folder):
    sim.release = ["logits"]
    assert checked()[:2] == ["failed", absent("logits", folder)]


@pytest.mark.parametrize(("name", "content"), [("out/q4.gguf", "q4"), ("base.gguf", "base")])
def test_a_file_with_other_bytes(checked, name, content):
    assert checked({"out/q4.gguf": "q4", "copy.gguf": "q4"} | {name: "other"})[:2] == [
        "failed",
        f"{name} is sha256:{sha256('other')}, and should be sha256:{sha256(content)}.",
    ]


def test_only_a_release_file_must_be_there(checked, folder):
    assert checked() == [
        "failed",
        absent("out/q4.gguf", folder),
        MATCHING.format("none"),
        UNCHECKED.format("base.gguf"),
    ]
    assert checked({"q4.gguf": "q4"}) == [
        "passed",
        MATCHING.format("out/q4.gguf"),
        UNCHECKED.format("base.gguf"),
    ]


def test_only_a_release_file_is_found_under_another_name(sim, checked):
    sim.file("base", path="in/base.gguf")
    sim.file("twin", "q4")
    assert checked({"Published.gguf": "q4", "base.gguf": "base", "decoy": "q8"}) == [
        "passed",
        MATCHING.format("out/q4.gguf"),
        "out/q4.gguf was found as Published.gguf.",
        UNCHECKED.format("in/base.gguf, twin"),
    ]


def test_only_files_of_the_right_size_are_read_in_the_search_for_a_renamed_one(folder):
    write(folder, {"same size": "q8", "larger": "base"})
    wanted = Wanted("q4.gguf", sha256("q4"), 2, released=True, part_of=None)
    assert folder_digests([wanted], folder) == {"same size": sha256("q8")}
    write(folder, {"q4.gguf": "q4", "out/q4.gguf": "q4"})
    assert list(folder_digests([replace(wanted, path="out/q4.gguf")], folder)) == ["out/q4.gguf"]


def test_a_folder_with_none_of_the_files(sim, checked, folder):
    sim.release = []
    assert checked()[:2] == ["failed", f"None of its files could be checked in {folder}."]


def test_a_folder_that_does_not_exist(checked, folder):
    with pytest.raises(BadInput, match="typo is not a folder"):
        checked(where=folder / "typo")


def test_shards_under_other_names(sim, checked, folder):
    sim.folder("q4", {"m-1.gguf": "1", "m-2.gguf": "2"}, path="m-1.gguf", layout="group")
    assert checked({"m-1.gguf": "1", "x-2.gguf": "2"})[:2] == ["failed", absent("m-2.gguf", folder)]
    assert checked({"m-2.gguf": "2"})[0] == "passed"


def test_a_file_added_to_a_released_folder(sim, checked):
    sim.folder("q4", {"a": "1"}, path="out/m")
    sim.folder("base", {"a": "1"}, path="texts")
    harmless = ["out/m/.DS_Store", "out/m/.git/HEAD", "out/more", "texts/b"]
    assert checked({"out/m/a": "1"} | dict.fromkeys(harmless, ""))[0] == "passed"
    assert checked({"out/m/sub/code.py": ""})[:2] == [
        "failed",
        "The folder out/m holds files that are no part of it: out/m/sub/code.py.",
    ]


@pytest.mark.parametrize(("count", "end"), [(20, "f19."), (22, "f19 and 2 more.")])
def test_twenty_files_are_named_and_the_rest_counted(sim, checked, count, end):
    sim.folder("base", {f"f{number:02}": "1" for number in range(count)})
    assert checked()[-1].endswith(end)


def test_a_link_is_followed_only_within_the_folder(checked, folder):
    write(folder.parent, {"outside": "q4"})
    (folder / "q4.gguf").symlink_to("../outside")
    (folder / "base.gguf").symlink_to("../outside")
    why = f"a link leads out of {folder} at"
    assert checked({"inside": "q4"}) == [
        "failed",
        NO_DIGEST.format(why),
        MATCHING.format("none"),
        f"Not checked, because {why} base.gguf.",
    ]
    (folder / "q4.gguf").unlink()
    (folder / "q4.gguf").symlink_to("inside")
    assert checked()[0] == "passed"


def test_a_linked_folder_outside_is_not_listed(sim, checked, folder):
    sim.folder("q4", {"a": "1"}, path="m")
    write(folder.parent, {"outside/a": "1", "outside/private": ""})
    (folder / "m").symlink_to("../outside")
    outcome, *details = checked()
    assert outcome == "failed"
    assert "m/private" not in " ".join(details)


@pytest.mark.parametrize(
    ("blob", "outcome"),
    [("hub/models--a--b/1", "passed"), ("hub/blobs/1", "passed"), ("1", "failed")],
)
def test_a_snapshot_may_link_only_within_the_hubs_cache(checked, folder, blob, outcome):
    snapshot = folder / "hub/models--a--b/snapshots/abc"
    write(folder, {blob: "q4", snapshot / "README.md": ""})
    (snapshot / "q4.gguf").symlink_to(folder / blob)
    assert checked(where=snapshot)[0] == outcome


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache") as served:
        monkeypatch.setattr(constants, "ENDPOINT", served.env["HF_ENDPOINT"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield served
        assert served.downloads == []


@pytest.mark.parametrize("below", ["", "/v2"])
def test_the_hubs_own_digests_are_compared(hub, checked, below):
    hub.files = {"base.gguf": b"other"} if below else {}
    hub.files[f"{below}/out/q4.gguf".lstrip("/")] = b"q4"
    where = f"hf://{REPO}{below}"
    assert checked(where=where) == [
        "passed",
        f"Matching, by the sha256 values that the hub states for {where}; nothing was downloaded:"
        " out/q4.gguf.",
        UNCHECKED.format("base.gguf"),
    ]


def test_a_release_file_for_which_the_hub_has_no_digest(hub, checked):
    hub.files, hub.in_git = {"q4.gguf": b"q4", "copy.gguf": b"q4"}, {"q4.gguf"}
    assert checked(where=f"hf://{REPO}")[:2] == [
        "failed",
        NO_DIGEST.format("the hub states no sha256 for"),
    ]


def test_a_file_added_to_a_released_folder_on_the_hub(sim, hub, checked):
    sim.folder("q4", {"a": "1"}, path="m")
    hub.files = {"m/a": b"1", "m/code.py": b"", "more": b""}
    assert checked(where=f"hf://{REPO}")[:2] == [
        "failed",
        "The folder m holds files that are no part of it: m/code.py.",
    ]


@pytest.fixture
def public(tmp_path, folder):
    """The key that signed the folder `m`, in `m.sig`."""
    write(folder, {"m/sub/a": "1"})
    generate_keys(tmp_path / "k.key", tmp_path / "k.pub")
    sign_file(folder / "m", SigningKey((tmp_path / "k.key").read_bytes(), "k.key"))
    return tmp_path / "k.pub"


def test_a_detached_signature_checks_the_files_beside_it_or_elsewhere(folder, public):
    found = verify(folder / "m.sig", Demands(key=public))
    assert found.passed
    assert [(check.name, check.outcome) for check in found.checks] == [
        ("signature", "passed"),
        ("files", "passed"),
    ]
    elsewhere = verify(folder / "m.sig", Demands(key=public, artifacts=str(folder.parent)))
    assert refusals(elsewhere)["files"][0] == absent("m/sub/a", folder.parent)


@pytest.mark.parametrize("name", ["m/sub/a", "m/added"])
def test_a_signed_folder_that_was_changed(folder, public, name):
    write(folder, {name: "other"})
    assert name in refusals(verify(folder / "m.sig", Demands(key=public)))["files"][0]


def test_a_detached_signature_needs_a_key_and_takes_no_plan(sim, folder, public):
    for demands in (Demands(), Demands(key=public, plan=sim.protocol)):
        with pytest.raises(BadInput, match="sig is a detached signature: check it with --key"):
            verify(folder / "m.sig", demands)


def test_a_detached_signature_is_no_receipt_to_report(folder, public):
    with pytest.raises(BadInput, match="sig is a detached signature, not a receipt"):
        sound_receipt(folder / "m.sig")
