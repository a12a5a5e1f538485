import pytest

from quantledger.gates.freshness import own_causes
from quantledger.schemas.environment import Identity
from quantledger.schemas.gates import Cause
from tests.gates.simulator import failed, labels, passed, sha256

ENGINE = {"name": "llama.cpp", "version": "1", "build_flags": "AVX2", "backend": "CPU"}


@pytest.fixture
def sim(sim):
    sim.run("q4", "quantize", weights="base", config={"type": "Q4_0", "engine": {"layers": 1}})
    return sim


def cause(kind, name, message, recorded=None, now=None, path=None):
    fields = {"message": message, "recorded": recorded, "now": now, "path": path}
    return Cause(stage="q4", kind=kind, name=name, **fields)


def causes(sim):
    verdict = sim.verdict("fresh")
    assert failed(verdict) == [f"{each.stage} is stale: {each.message}" for each in verdict.causes]
    return verdict.causes


def digest(content):
    return f"sha256:{sha256(content)}"


def test_untouched_records_pass(sim):
    verdict = sim.verdict("fresh")
    assert passed(verdict) == ["Every record matches its files and its config."]
    assert (verdict.labels, verdict.causes) == ([], [])


def test_an_audit_of_no_step_fails(sim):
    sim.steps.clear()
    assert failed(sim.verdict("fresh")) == ["There is nothing to judge."]


def test_a_step_that_never_ran(sim):
    del sim.entries["q4"]
    assert causes(sim) == [cause("attempt", "q4", "it has not run")]


@pytest.mark.parametrize(
    ("outcome", "error", "ending"),
    [
        ("failed", "exit status 2", "failed: exit status 2"),
        ("stopped", None, "was stopped by the watchdog"),
        ("invalid", None, "is invalid"),
        ("interrupted", None, "was interrupted"),
    ],
)
def test_an_attempt_that_did_not_succeed(sim, outcome, error, ending):
    sim.record("q4", outcome=outcome, error=error)
    assert causes(sim) == [cause("attempt", "q4", f"its last attempt {ending}", outcome)]


def test_another_kind_is_the_only_cause_given(sim):
    sim.edit("q4", kind="heal", version=2)
    assert causes(sim) == [cause("kind", "kind", "its kind changed", "quantize", "heal")]


def test_newer_code(sim):
    sim.edit("q4", version=2)
    message = "the code of quantize changed in a way that alters its results"
    assert causes(sim) == [cause("version", "quantize", message, 1, 2)]


def test_a_changed_key_in_a_nested_table(sim):
    config = {"type": "Q4_0", "engine": {"layers": 2}}
    sim.edit("q4", config=config, chosen=config)
    message = 'its config key "engine.layers" changed'
    assert causes(sim) == [cause("config", "engine.layers", message, 1, 2)]


def test_a_key_that_was_set_and_one_that_was_unset(sim):
    config = {"seed": 1, "engine": {"layers": 1}}
    sim.edit("q4", config=config, chosen=config)
    assert [(c.name, c.recorded, c.now) for c in causes(sim)] == [
        ("seed", None, 1),
        ("type", "Q4_0", None),
    ]


def test_a_changed_default(sim):
    sim.edit("q4", config={"damping": 1}, chosen={})
    sim.record("q4")
    sim.edit("q4", config={"damping": 2})
    assert [each.name for each in causes(sim)] == ["damping"]


def test_an_option_that_came_or_went_at_its_default_stales_nothing(sim):
    sim.edit("q4", config={"old": 1}, chosen={})
    sim.record("q4")
    sim.edit("q4", config={"new": 1})
    passed(sim.verdict("fresh"))


def test_a_changed_input(sim):
    sim.file("base", "other", path="moved.gguf")
    message = 'its input "base" changed'
    assert causes(sim) == [
        cause("input", "base", message, digest("base"), digest("other"), "moved.gguf")
    ]


def test_a_moved_input_with_the_same_bytes_is_fresh(sim):
    sim.file("base", path="moved.gguf")
    passed(sim.verdict("fresh"))


def test_a_missing_input(sim):
    del sim.artifacts["base"]
    message = 'its input "base" is missing'
    assert causes(sim) == [cause("input", "base", message, digest("base"), None, "base.gguf")]


def test_an_input_that_the_record_never_read(sim):
    entry = sim.entries["q4"]
    sim.run("q4", "quantize", weights="base", data="text", config=sim.steps["q4"].config)
    sim.entries["q4"] = entry
    message = 'its input "text" is new'
    assert causes(sim) == [cause("input", "text", message, None, digest("text"), "text")]
    del sim.artifacts["text"]
    assert causes(sim) == [cause("input", "text", 'its input "text" is missing')]


def test_an_input_that_is_no_longer_read(sim):
    sim.edit("q4", inputs={})
    message = 'its input "base" is gone, or is no longer read'
    assert causes(sim) == [cause("input", "base", message, digest("base"), None, "base.gguf")]


def test_a_file_that_is_read_in_two_roles_is_one_cause(sim):
    sim.run("q4", weights="base", reference="base")
    sim.file("base", "other")
    assert len(causes(sim)) == 1


def test_a_changed_output(sim):
    sim.file("q4", "other")
    message = 'its output "q4" changed'
    assert causes(sim) == [cause("output", "q4", message, digest("q4"), digest("other"), "q4")]


@pytest.mark.parametrize(
    ("now", "named"),
    [
        ({"a": "1", "b": "other", "c": "3"}, "b"),
        ({"a": "other", "c": "3", "d": "4"}, "a, b, d"),
        ({"d": "4"}, "a, b, c and 1 more"),
    ],
)
def test_the_changed_files_of_a_folder_are_named(sim, now, named):
    sim.folder("base", {"a": "1", "b": "2", "c": "3"})
    sim.record("q4")
    sim.folder("base", now)
    assert [each.message for each in causes(sim)] == [f'its input "base" changed, in {named}']


def test_staleness_reaches_every_step_downstream(sim):
    sim.run("healed", weights="q4", data="q4")
    sim.run("packed", weights="healed")
    sim.run("apart", data="text")
    sim.file("base", "other")
    assert [(c.stage, c.kind, c.name, c.message) for c in causes(sim)[1:]] == [
        ("healed", "upstream", "q4", 'the stage "q4" before it is stale'),
        ("packed", "upstream", "healed", 'the stage "healed" before it is stale'),
    ]


def test_a_step_that_reads_a_later_one_is_never_fresh(sim):
    sim.run("q4", weights="later")
    sim.run("later", data="text")
    assert [(each.stage, each.kind) for each in causes(sim)] == [("q4", "upstream")]


def test_an_imported_record_is_labelled_while_it_is_fresh(sim):
    sim.record("q4", origin="laptop")
    assert labels(sim.verdict("fresh")) == ['q4: imported from the ledger "laptop"']
    sim.file("base", "other")
    assert labels(sim.verdict("fresh")) == []


@pytest.mark.parametrize(
    ("here", "expected"),
    [
        (
            {"hardware": "M2"},
            ("hardware", "hardware", "it was timed on other hardware", "M1", "M2"),
        ),
        (
            {"engine": ENGINE | {"backend": "Metal"}},
            ("engine", "backend", "the engine's backend changed", "CPU", "Metal"),
        ),
        (
            {"variables": {}},
            ("variable", "GGML_A", "the environment variable GGML_A changed", "1", None),
        ),
        (
            {"programs": {"sh": sha256("sh")}},
            ("program", "sh", 'the program "sh" changed', None, sha256("sh")),
        ),
    ],
)
def test_only_a_run_compares_the_environment(sim, here, expected):
    recorded = {"hardware": "M1", "engine": ENGINE, "variables": {"GGML_A": "1"}}
    sim.record("q4", identity=recorded)
    work = sim.steps["q4"], sim.entries["q4"].record, sim.artifacts
    assert own_causes(*work, Identity(**recorded | here)) == [cause(*expected)]
    assert own_causes(*work, Identity(**recorded)) == []
    passed(sim.verdict("fresh"))


def test_an_engine_where_the_record_had_none(sim):
    work = sim.steps["q4"], sim.entries["q4"].record, sim.artifacts
    assert {each.name for each in own_causes(*work, Identity(engine=ENGINE))} == set(ENGINE)
