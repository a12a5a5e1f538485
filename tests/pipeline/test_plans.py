import pytest

from quantledger.schemas.plan import parse_size
from tests.cli_runner import PLAN

MISTAKES = {
    "top-level key": ("[inputs]", "[input]", 'unknown key "input". Did you mean "inputs"?'),
    "stage key": (
        'argv = ["sh", "upper.sh"]',
        'args = ["sh"]',
        'stages.upper: unknown key "args". Did you mean "argv"?',
    ),
    "kind": ('"command"', '"comand"', 'unknown kind "comand". Did you mean "command"?'),
    "name": ('["words"]', '["word"]', 'no input or stage is called "word". Did you mean "words"?'),
    "cycle": ('["words"]', '["count"]', "cycle: "),
    "gate kind": ('"threshold"', '"treshold"', 'Did you mean "threshold"?'),
    "gate key": ("max =", "maxx =", 'unknown key "maxx". Did you mean "max"?'),
    "gate without a bound": ("max = 10", "", "give `min`, `max` or both"),
    "gate on nothing": ('"count.words"', '"cuont.words"', 'Did you mean "count"?'),
    "threshold of nan": ("max = 10", "max = nan", "finite"),
    "overriding fresh": ("gates.short", "gates.fresh", "and matched take no options"),
    "release": ("[inputs]", 'release = ["cont"]\n[inputs]', 'Did you mean "count"?'),
    "shell line": ('["sh", "upper.sh"]', '"sh upper.sh"', "no shell runs it"),
    "output on an input": (
        '["out/upper.txt"]',
        '["data/../data/words.txt"]',
        'would overwrite the input "words"',
    ),
    "output around an input": (
        '["out/upper.txt"]',
        '["data"]',
        'would overwrite the input "words"',
    ),
    "output on the plan": ('["out/upper.txt"]', '["audit.toml"]', "would overwrite the plan"),
    "output on the project": ('["out/upper.txt"]', '["."]', "would overwrite the project folder"),
    "output in the workspace": ('["out/upper.txt"]', '[".quantledger/x"]', "lies in the workspace"),
    "one output twice": (
        '["out/count.txt"]',
        '["out/upper.txt"]',
        'overwrite the output of "upper"',
    ),
    "taken name": ("[inputs]", "[inputs]\nupper = 'x'", 'the name "upper" is taken'),
    "pattern": ("(\\d+)", "(\\d+", "not a regular expression"),
    "size": ("[inputs]", '[limits]\nmax_memory = "lots"\n[inputs]', "not a size"),
    "hub address": ("data/words.txt", "hf://nothing", "not of the form hf://owner/repo"),
    "toml": ("[inputs]", "[inputs", "not valid TOML"),
    "nesting": ("max = 10", "max = " + "[" * 5000 + "]" * 5000, "audit.toml"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_before_anything_runs(project, mistake):
    old, new, message = MISTAKES[mistake]
    project.two_stages().edit("audit.toml", old, new)
    result = project("run", "--json", status=2)
    assert message in result.err
    assert "audit.toml" in result.json["error"]
    assert not (project / ".quantledger").exists()


def test_a_plan_as_windows_saves_it(done):
    (done / "audit.toml").write_bytes(b"\xef\xbb\xbf" + PLAN.replace("\n", "\r\n").strip().encode())
    done("status")
    (done / "audit.toml").write_bytes(PLAN.encode("utf-16"))
    assert "not UTF-8" in done("status", status=2).err


def test_a_plan_without_stages_passes_nothing(project):
    project.plan("")
    assert '"stages" is missing' in project("gate", status=2).err


def test_a_missing_plan_says_how_to_get_one(project):
    assert "quantledger init" in project("run", status=2).err


def test_the_workspace_lies_beside_the_plan_unless_given(project, tmp_path):
    project.two_stages()
    outside = type(project)(tmp_path / "outside")
    outside("run", project / "audit.toml")
    assert (project / ".quantledger/ledger.sqlite").exists()
    outside("status", project / "audit.toml", "--workspace", "other", status=1)


def test_a_long_chain_of_stages_resolves(project):
    stage = '[stages.s{0}]\nkind="command"\nargv=["true"]\ninputs=["s{1}"]\noutputs=["o{0}"]\n'
    project.plan(
        '[inputs]\ns0 = "x"\n' + "".join(stage.format(n, n - 1) for n in range(1500, 0, -1))
    )
    stages = project("status", "--json", status=1).json["stages"]
    assert [stage["name"] for stage in stages] == [f"s{n}" for n in range(1, 1501)]


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("2GiB", 2**31),
        ("2G", 2**31),
        ("2g", 2**31),
        ("2 GB", 2 * 10**9),
        ("1.5MiB", 3 * 2**19),
        ("512", 512),
    ],
)
def test_sizes(typed, size):
    assert parse_size(typed) == size


def test_another_package_adds_a_kind_through_an_entry_point(project, tmp_path):
    site = type(project)(tmp_path / "site")
    site.write("extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    site.write("extra-1.dist-info/entry_points.txt", "[quantledger.stages]\ngreet = extra:Greet\n")
    site.write(
        "extra.py",
        "from quantledger.stages.base import Stage\n"
        "class Greet(Stage):\n"
        "    kind = 'greet'; version = 1; suffix = '.txt'\n"
        "    whom: str\n"
        "    def run(self, job):\n"
        "        job.output.write_text('hello ' + self.whom)\n"
        "        return {'letters': len(self.whom), 'lost': float('nan')}\n",
    )
    project.plan('[stages.hi]\nkind = "greet"\nwhom = "you"')
    project.apart("run", env={"PYTHONPATH": str(site.root)})
    assert project.read("out/hi.txt") == "hello you"
    assert project.records()[0]["metrics"] == {"letters": 3, "lost": None}


def test_a_lone_first_shard_is_not_a_model(project):
    project.plan("""
        inputs.m = { path = "m-00001-of-00002.gguf", shards = false }
        stages.q = { kind = "quantize", model = "m", type = "Q4_0" }
    """)
    assert "without being hashed" in project("status", status=2).err
