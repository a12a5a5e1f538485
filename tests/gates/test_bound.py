import pytest

from tests.gates.simulator import failed, labels, passed

NOT_AN_ANCESTOR = (
    'The reference "base" is not an ancestor of "q4". If that model was made from it elsewhere,'
    ' declare derived_from = "base".'
)
SAME_FILE = '"q4" is the same file as its reference "base".'
NONE_RELEASED = "The figures are about q4, q8, and none is about a release file: {}."


@pytest.fixture
def sim(sim):
    sim.run("q4", "quantize", weights="base")
    sim.run("q8", "quantize", weights="base")
    sim.measure("q4", "q8")
    sim.release = ["q4"]
    return sim


def test_descendants_that_were_measured_alike_pass(sim):
    verdict = sim.verdict("bound")
    assert passed(verdict) == ["Every figure was measured on the files that it names."]
    assert verdict.labels == []


def test_a_missing_release_file(sim):
    sim.release += ["gone"]
    assert failed(sim.verdict("bound")) == ['The release file "gone" is missing.']


def test_a_candidate_with_other_bytes_today(sim):
    sim.file("q4", "other")
    reason = '"score/q4" was measured on other bytes than today\'s "q4".'
    assert failed(sim.verdict("bound")) == [reason]


def test_a_reference_with_other_bytes_than_its_stored_logits_had(sim):
    sim.file("base", "other")
    reason = '"logits" was measured on other bytes than today\'s "base".'
    assert failed(sim.verdict("bound")) == [reason]


def test_a_missing_reference(sim):
    del sim.artifacts["base"]
    assert '"base" is missing.' in failed(sim.verdict("bound"))


def test_a_measurement_that_never_ran(sim):
    del sim.entries["score/q4"]
    assert failed(sim.verdict("bound")) == ['"score/q4" has not been measured.']


def test_a_measurement_that_failed_hides_no_other_fault(sim):
    sim.record("score/q4", outcome="failed")
    sim.file("q8", "other")
    assert failed(sim.verdict("bound")) == [
        '"score/q4" has not been measured.',
        '"score/q8" was measured on other bytes than today\'s "q8".',
    ]


def test_other_windows_than_the_reference_and_the_other_candidate_had(sim):
    sim.score("q4", windows="other windows")
    assert failed(sim.verdict("bound")) == [
        '"score/q4" and its reference were computed on different windows.',
        'The figures of "quality" do not share their windows.',
    ]


def test_figures_against_different_references(sim):
    sim.score("q4", reference="base")
    assert failed(sim.verdict("bound")) == [
        'The figures of "quality" do not share their reference.'
    ]


def test_figures_from_different_engines(sim):
    sim.score("q4", identity={"variables": {"GGML_A": "1"}})
    assert failed(sim.verdict("bound")) == ['The figures of "quality" come from different engines.']


def test_a_summary_of_no_measurement(sim):
    sim.run("quality", "kld-summary", data=["q4", "text"])
    assert failed(sim.verdict("bound")) == ['"quality" summarises no measurement.']


def test_a_copy_of_the_reference_as_candidate(sim):
    sim.file("q4", "base")
    sim.score("q4")
    assert failed(sim.verdict("bound")) == [SAME_FILE]


def test_the_reference_may_be_its_own_candidate_only_with_another_engine_setting(sim):
    sim.file("q4", "base")
    config = {"engine": {"flash_attention": False}}
    sim.score("q4", config=config)
    passed(sim.verdict("bound"))
    sim.run("logits", "reference-logits", reference="base", windows="windows", config=config)
    assert failed(sim.verdict("bound")) == [SAME_FILE]


def test_a_reference_that_is_no_ancestor(sim):
    sim.run("q4", "quantize", weights="stranger", data="base")
    assert failed(sim.verdict("bound")) == [NOT_AN_ANCESTOR]


def test_an_ancestor_may_be_declared_and_distant_and_known_by_its_bytes(sim):
    sim.run("q4", "quantize", weights="download")
    sim.model("download", derived_from=["deleted", "copy"])
    sim.file("copy", "base")
    passed(sim.verdict("bound"))


def test_models_that_are_declared_to_descend_from_each_other(sim):
    del sim.steps["q4"]
    sim.model("q4", derived_from=["twin"])
    sim.model("twin", derived_from=["q4", "twin"])
    assert failed(sim.verdict("bound")) == [NOT_AN_ANCESTOR]


def test_a_reference_that_is_prepared_from_itself(sim):
    sim.run("logits", "reference-logits", reference="logits", windows="windows")
    assert 'The reference "logits" is not an ancestor' in failed(sim.verdict("bound"))[0]


def test_a_measurement_needs_no_reference(sim):
    sim.run("timing", "timing", candidate="base")
    passed(sim.verdict("bound"))


def test_figures_about_no_release_file(sim):
    sim.file("healed")
    sim.file("packed")
    sim.release = ["healed", "packed"]
    assert failed(sim.verdict("bound")) == [NONE_RELEASED.format("healed, packed")]


def test_a_released_model_that_was_not_measured_is_labelled(sim):
    sim.file("healed", path="Healed.GGUF")
    sim.file("notes", path="notes.txt")
    sim.release += ["healed", "notes"]
    verdict = sim.verdict("bound")
    passed(verdict)
    assert labels(verdict) == ["healed: released, but not measured"]


def test_a_copy_of_a_measured_file_counts_as_measured(sim):
    sim.file("copy", "q4")
    sim.release = ["copy"]
    passed(sim.verdict("bound"))


def test_a_plan_that_measures_nothing_may_release_anything(sim):
    sim.steps = {"q4": sim.steps["q4"]}
    sim.release = ["base"]
    verdict = sim.verdict("bound")
    passed(verdict)
    assert verdict.labels == []


@pytest.mark.parametrize(
    ("step", "outcome"),
    [
        ({"config": {"metrics": {"words": "(.*)"}}}, "passed"),
        ({"kind": "function"}, "passed"),
        ({}, "failed"),
    ],
)
def test_only_a_command_that_yields_figures_measures_what_it_reads(sim, step, outcome):
    sim.run("count", data="healed", **step)
    sim.release = ["healed"]
    assert sim.verdict("bound").outcome == outcome


def test_the_scorings_of_a_test_split_are_counted_in_a_label(sim):
    sim.scorings = {"wiki": 2, "code": 1}
    assert labels(sim.verdict("bound")) == [
        "code: this test split has been scored once",
        "wiki: this test split has been scored 2 times",
    ]


CARRIED = (
    'renamed: "same" shows that it has the tensors, tokenizer and architecture of "q4",'
    ' so the figures of "q4" hold for it'
)


@pytest.mark.parametrize(
    ("keys", "caveat"),
    [([], ""), (["a", "b"], ", if a, b cannot change them, as the plan declares")],
)
def test_figures_carry_over_to_an_equivalent_file(sim, keys, caveat):
    sim.run("same", "equivalent", candidate="renamed", data="q4", config={"ignore_keys": keys})
    sim.release = ["renamed"]
    verdict = sim.verdict("bound")
    passed(verdict)
    assert labels(verdict) == [CARRIED + caveat]


def test_every_equivalence_is_labelled(sim):
    sim.run("same", "equivalent", candidate="renamed", data="q4")
    sim.run("also", "equivalent", candidate="retitled", data="q8")
    assert [label.subject for label in sim.verdict("bound").labels] == ["renamed", "retitled"]


def test_a_stale_equivalence_carries_nothing_over(sim):
    sim.run("same", "equivalent", candidate="renamed", data="q4")
    sim.edit("same", version=2)
    sim.release = ["renamed"]
    verdict = sim.verdict("bound")
    assert failed(verdict) == [NONE_RELEASED.format("renamed")]
    assert verdict.labels == []


def test_equivalence_to_a_file_that_was_not_measured_carries_nothing_over(sim):
    sim.run("same", "equivalent", candidate="renamed", data="unmeasured")
    sim.release = ["renamed"]
    assert failed(sim.verdict("bound")) == [NONE_RELEASED.format("renamed")]
