import pytest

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
