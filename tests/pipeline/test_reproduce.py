import pytest

from tests.forgery import rewrite

RECEIPT = "out/audit.receipt.json"


def results(project, *options, status=0):
    stages = project("reproduce", RECEIPT, "--yes", "--json", *options, status=status).json[
        "stages"
    ]
    return {stage["stage"]: stage["result"] for stage in stages}


def test_commands_are_shown_and_not_run_without_consent(done):
    shown = done("reproduce", RECEIPT, "--into", "clean", status=1).err
    assert "upper runs: sh upper.sh" in shown
    assert not (done / "clean").exists()


def test_it_runs_in_a_clean_folder_and_leaves_the_project_alone(done):
    records = done.records()
    assert results(done, "--into", "clean") == {"upper": "bit-identical", "count": "bit-identical"}
    assert done.read("clean/runs").split() == ["upper", "count"]
    assert (done.runs(), done.records()) == ([], records)


def test_an_input_with_other_bytes_is_refused(done):
    done.write("upper.sh", "echo other")
    assert "upper.sh has other bytes" in done("reproduce", RECEIPT, "--yes", status=2).err


@pytest.mark.parametrize(
    ("value", "expected", "status"),
    [("100", "bit-identical", 0), ("101", "within tolerance", 0), ("110", "different", 1)],
)
def test_a_figure_is_compared_within_the_tolerance(project, monkeypatch, value, expected, status):
    project.plan(
        "[stages.s]\nkind='command'\nargv=['sh', '-c', 'echo $SCORE']\nmetrics={x='(\\d+)'}"
    )
    monkeypatch.setenv("SCORE", "100")
    project("run")
    monkeypatch.setenv("SCORE", value)
    assert results(project, status=status) == {"s": expected}


def test_other_bytes_are_different_and_the_environment_is_compared(project, monkeypatch):
    project.plan("[stages.s]\nkind='command'\nargv=['sh', '-c', 'echo $$ > pid']\noutputs=['pid']")
    project("run")
    monkeypatch.setenv("OMP_DYNAMIC", "true")
    shown = project("reproduce", RECEIPT, "--yes", status=1).out
    assert "s: different" in shown
    assert "variables.OMP_DYNAMIC was None, and is now true" in shown


def test_a_stage_that_writes_outside_its_folder_is_refused(project):
    project.plan("[stages.s]\nkind='command'\nargv=['touch', '../away']\noutputs=['../away']")
    project("run")
    assert "outside its folder" in project("reproduce", RECEIPT, "--yes", status=2).err


def test_an_edited_receipt_is_not_run(done):
    rewrite(
        done / RECEIPT,
        lambda s: s["predicate"]["protocol"]["steps"][0]["config"].update(argv=["true"]),
    )
    done("reproduce", RECEIPT, "--yes", status=1)
