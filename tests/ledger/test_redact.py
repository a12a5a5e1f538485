from pathlib import Path

import pytest

from quantledger.ledger.redact import Redactor


@pytest.fixture
def redactor(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "quantized")
    return Redactor(Path("/srv/project"))


@pytest.mark.parametrize(
    "argv",
    [
        ["PGPASSWORD=hunter"],
        ["accessToken=hunter"],
        ["--apiToken", "hunter"],
        ['{"api_key": "hunter"}'],
        ["-H", "X-Api-Key:hunter"],
        ["-u", "bob:hunter"],
        ["curl -u bob:hunter"],
        ["github_pat_hunter0123456789abcdef"],
        ["https://127.0.0.1/f?a=1&sig=hunter"],
        ["tool --password hunter"],
        ["Authorization: token hunter"],
        ["--password=p@hunter"],
        ["https://bob:pa@hunter@127.0.0.1/"],
        ["/home/hunter/data"],
        ["--in=/Users/hunter/data"],
    ],
)
def test_it_is_hidden_and_a_change_to_it_still_shows(redactor, argv):
    hidden = redactor.value(argv)
    assert "hunter" not in str(hidden)
    assert redactor.value([word.replace("hunter", "gather") for word in argv]) != hidden


@pytest.mark.parametrize(
    "argv",
    [
        ["out/quantized.bin"],
        ["--tokens-file", "ids.txt", "--max-tokens", "5"],
        ["python", "-u", "run.py"],
        ["hf://owner/repo@main/m.gguf"],
        ["data/home/x", "monkey=1"],
    ],
)
def test_ordinary_arguments_stay_as_they_are(redactor, argv):
    assert redactor.value(argv) == argv


def test_the_project_folder_becomes_a_dot(redactor):
    assert redactor.text("cat /srv/project/a /srv/project2/a") == "cat ./a /srv/project2/a"
