"""Files as people save and type them give the result of the clean form."""

import base64
import codecs
import hashlib
import json
import sys
import unicodedata

import pytest

from quantledger.errors import BadInput
from quantledger.formats.token_ids import ManifestEntry, read_manifest
from quantledger.formats.toml import parse_toml
from quantledger.pipeline.loading import load_plan
from quantledger.schemas.receipt import SignedFiles
from tests.measuring import write

QUANTIZE = """
limits = {{ max_memory = "{size}", timeout = "{time}" }}
inputs.m = "mo dèle.gguf"
stages.q = {{ kind = "{kind}", model = "m", type = "{type}" }}
"""
CLEAN = {"size": "2GiB", "time": "5400", "kind": "quantize", "type": "Q4_K_M"}


def save_as_windows(path):
    content = path.read_bytes().strip().replace(b"\n", b"\r\n")
    path.write_bytes(codecs.BOM_UTF8 + content + b"\r\n\r\n")


def plan(tmp_path, **typed):
    return load_plan(write(tmp_path / "a.toml", QUANTIZE.format(**CLEAN | typed)))


def test_a_lock_keys_and_a_receipt_as_windows_saves_them(project):
    project.two_stages()("freeze")
    project("keygen", "clé 1")
    for name in ("audit.toml", "audit.lock", "clé 1.key", "clé 1.pub"):
        save_as_windows(project / name)
    project("run")
    project("receipt", "-o", "reçu 1.json", "--sign", "clé 1.key")
    save_as_windows(project / "reçu 1.json")
    checks = project("verify", "reçu 1.json", "--key", "clé 1.pub", "--json").out
    assert "Signed with the key" in checks
    assert project.verdicts()["frozen"]["outcome"] == "passed"


def test_a_digest_is_of_the_raw_bytes(done):
    save_as_windows(words := done / "data/words.txt")
    cause = done.causes()[0]
    assert hashlib.sha256(words.read_bytes()).hexdigest() in cause["now"]


def test_types_sizes_and_times_as_people_type_them(tmp_path):
    clean, typed = plan(tmp_path), plan(tmp_path, size="2g", time="1h 30m", type=" q4_k_m")
    assert typed.protocol == clean.protocol
    assert (typed.limits.max_memory, typed.limits.timeout) == (2**31, 5400)
    assert clean.limits == typed.limits


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"kind": "QUANTIZE"}, 'Did you mean "quantize"'),
        ({"size": "1,5G"}, "is not a size"),
        ({"size": "9" * 400 + "G"}, "is not a size"),
        ({"time": "1:30"}, "is not a duration"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, typed, message):
    with pytest.raises(BadInput, match=message):
        plan(tmp_path, **typed)


@pytest.mark.parametrize("pasted", ["\xa0", "\u201c"])
def test_a_character_from_a_web_page_is_named(pasted):
    with pytest.raises(BadInput, match=f"line 2.*That is a {unicodedata.name(pasted)}"):
        parse_toml(f'a = 1\nb = {pasted}"x"', "The plan")


@pytest.mark.skipif(sys.platform != "linux", reason="macOS spells every path in UTF-8")
def test_a_path_that_an_ascii_locale_cannot_spell_is_refused_with_the_fix(project):
    project.two_stages().edit("audit.toml", "words.txt", "wörds.txt")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Set PYTHONUTF8=1" in project.apart("status", status=2, env=ascii_only).err


@pytest.mark.parametrize("line", ['out = "\\u0000"', 'inputs.a = { path = "a", side = "\\u0000" }'])
def test_a_nul_in_a_path_is_refused(tmp_path, line):
    with pytest.raises(BadInput, match="should match pattern"):
        load_plan(write(tmp_path / "a.toml", line + QUANTIZE.format(**CLEAN)))


def test_a_manifest_with_numbers_for_names_and_text_for_numbers(tmp_path):
    entries = '[{"name": 7, "n_prompt": "256", "n_gen": 128.0, "note": null}]'
    save_as_windows(write(tmp_path / "manifest.json", entries))
    assert read_manifest(tmp_path) == [ManifestEntry(name="7", n_prompt=256, n_gen=128)]


def test_fields_that_another_in_toto_tool_adds_are_ignored(project):
    project("keygen", "me")
    project("sign", project.write("model.bin", "weights"), "--key", "me.key")
    statement = json.loads(base64.b64decode(json.loads(project.read("model.bin.sig"))["payload"]))
    (subject,) = statement["subject"]
    extended = subject | {"uri": "file:model.bin", "digest": subject["digest"] | {"sha512": "00"}}
    opened = SignedFiles.model_validate(statement | {"subject": [extended], "note": "x"})
    assert opened == SignedFiles.model_validate(statement)
