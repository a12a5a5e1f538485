import shutil
import socket

import pytest
from huggingface_hub import constants

from quantledger.errors import BadInput
from quantledger.pipeline import hub as client
from quantledger.schemas.plan import FileTable
from tests.fake_hub import serving

RECEIPT = "out/audit.receipt.json"


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub-cache") as served:
        yield served


def test_a_download_is_recorded_with_its_revision_and_followed_when_it_moves(project, hub):
    hub.files["m.gguf"] = b"first"
    project.plan("""
        [inputs]
        model = "hf://owner/repo/m.gguf"
        [stages.copy]
        kind = "command"
        argv = ["true"]
        edits = { "out/m.gguf" = "model" }
    """)
    project.apart("run", env=hub.env)
    (read,) = project.records()[0]["inputs"].values()
    assert (read["source"], read["revision"]) == ("hf://owner/repo/m.gguf", hub.commit)

    (project / ".quantledger/cache.sqlite").unlink()
    project.apart("run", env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert len(project.records()) == 1

    hub.files["m.gguf"] = b"second"
    project.apart("run", env=hub.env)
    assert project.read("out/m.gguf") == "second"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner/other", "no such repository"),
        ("hf://owner/repo/absent.gguf", "no file absent.gguf"),
    ],
)
def test_what_the_hub_lacks_is_bad_input(project, hub, address, message):
    hub.files["m.gguf"] = b"x"
    assert (
        message in project.apart("exec", "--in", address, "--", "true", status=2, env=hub.env).err
    )


def test_verify_against_the_hub_downloads_nothing(done, hub):
    verify = ["verify", RECEIPT, "--artifacts", "hf://owner/repo@main"]
    hub.files["count.txt"] = (done / "out/count.txt").read_bytes()
    assert "nothing was downloaded" in done.apart(*verify, env=hub.env).out
    hub.in_git.add("count.txt")
    assert "could not be checked" in done.apart(*verify, env=hub.env, status=1).out
    hub.in_git.clear()
    hub.files["count.txt"] = b"other"
    assert "count.txt is sha256:" in done.apart(*verify, env=hub.env, status=1).out
    assert hub.downloads == []


def test_a_published_output_stays_fresh_and_is_rebuilt_only_when_needed(done, hub):
    done.edit(
        "audit.toml",
        '["out/upper.txt"]',
        '[{ path = "out/upper.txt", published = "hf://owner/repo" }]',
    )
    content = (done / "out/upper.txt").read_bytes()
    (done / "out/upper.txt").unlink()
    hub.files["upper.txt"] = b"something else"
    done.apart("gate", env=hub.env, status=1)

    hub.files["upper.txt"] = content
    done.apart("run", env=hub.env)
    assert done.runs() == []
    done("verify", RECEIPT)

    done.edit("audit.toml", "wc -w", "wc  -w")
    done.apart("run", env=hub.env)
    assert done.runs() == ["upper", "count"]


@pytest.fixture
def here(hub, tmp_path, monkeypatch):
    """The hub, for this process. The client has read its variables already."""
    endpoint = hub.env["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    hub.files |= {"config.json": b"{}", "model.safetensors": b"weights"}
    return hub


def fetch(path, revision=None):
    return client.fetch(FileTable(path=f"hf://owner/repo{path}"), revision)


@pytest.mark.parametrize(
    ("text", "revision", "path"),
    [
        ("hf://owner/repo@refs/pr/12/a/m.gguf", "refs/pr/12", "a/m.gguf"),
        ("hf://owner/repo/m.gguf@refs/pr/12", "refs/pr/12", "m.gguf"),
        ("hf://models/owner/repo@a%2Fb", "a/b", ""),
    ],
)
def test_addresses_are_read_as_the_hubs_own_tools_write_them(text, revision, path):
    assert client.Address.parse(text) == client.Address(text, "owner/repo", revision, path)


def test_a_dataset_is_not_taken_for_a_model_of_the_owner_datasets():
    with pytest.raises(BadInput, match="not in a model repository"):
        client.Address.parse("hf://datasets/owner/repo/text.txt")


def test_a_repository_of_quants_needs_a_file_name(here):
    here.files = {"m.gguf": b"x"}
    with pytest.raises(client.NotOnHub, match="Name a file in it"):
        fetch("")


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (
            (401, b"", {"X-Error-Message": "Invalid credentials in Authorization header"}),
            BadInput,
            "Invalid credentials",
        ),
        (
            (403, b"", {"X-Error-Message": "Access to this resource is disabled."}),
            BadInput,
            "disabled",
        ),
        ((404, b"", {"X-Error-Code": "RevisionNotFound"}), client.NotOnHub, "no such revision"),
        ((429, b"", {}), client.HubUnreachable, "Too Many Requests"),
        ((503, b"", {}), client.HubUnreachable, "503"),
        ((200, b"<html>Log in</html>", {}), client.HubUnreachable, "could not be had"),
    ],
)
def test_only_a_hub_that_gives_no_answer_counts_as_offline(here, answer, kind, message):
    here.every_answer = answer
    with pytest.raises(BadInput, match=message) as raised:
        fetch("/config.json")
    assert raised.type is kind


def test_after_a_refusal_the_cache_serves_only_a_named_commit(here):
    cached = fetch("/config.json")
    here.every_answer = (401, b"", {"X-Error-Message": "Invalid credentials"})
    assert fetch("/config.json", here.commit) == cached
    with pytest.raises(BadInput, match="Invalid credentials"):
        fetch("/config.json")


def test_a_gate_stops_downloads_and_hides_digests(here):
    here.gated = True
    with pytest.raises(BadInput, match="is gated"):
        fetch("/model.safetensors")
    assert client.hub_digests(client.Address.parse("hf://owner/repo"))["model.safetensors"] is None


def test_a_silent_hub_is_given_up_on_and_the_cache_serves(here, monkeypatch):
    online = fetch("")
    monkeypatch.setattr(client, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert fetch("") == fetch("", here.commit) == online
        with pytest.raises(client.HubUnreachable, match="timed out"):
            client.hub_digests(client.Address.parse("hf://owner/repo"))


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("path", ["", "/model.safetensors"])
def test_offline_a_part_of_a_repository_does_not_pass_for_it(here, monkeypatch, path, listed):
    cached, _ = fetch("/config.json")
    if not listed:  # as other programs leave the cache
        shutil.rmtree(cached.path.parents[2] / "trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("/config.json")[0] == cached
    with pytest.raises(client.HubUnreachable, match="offline mode"):
        fetch(path)
