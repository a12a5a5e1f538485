import copy
import json

import pytest

from quantledger.stages.base import Stage
from quantledger.stages.registry import all_kinds, find_kind
from tests import golden

STORED = json.loads(golden.STORED.read_text())
# Their figures are those of another program, whose digest is in their key.
OUTSIDE = {"perplexity-reference", "perplexity-score"}


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return golden.measure(tmp_path_factory.mktemp("golden"))


def test_no_result_changes_without_a_new_version(today):
    assert golden.unannounced(STORED, today) == []
    for name, step in STORED["steps"].items():
        now = today["steps"][name]
        same = all(now[key] == step[key] for key in ("version", "defaults"))
        assert same, f"{name} is new work: run `python -m tests.golden`"
        expected = step["figure"] and pytest.approx(step["figure"], rel=0.2)
        assert now["figure"] == expected, name


def test_a_changed_result_would_be_noticed():
    changed = copy.deepcopy(STORED)
    changed["steps"]["healed/tensors"]["outputs"] = ["0" * 64]
    assert golden.unannounced(STORED, changed) == [
        "healed/tensors gives other results: raise the version of heal-tensors"
    ]


def test_every_kind_that_computes_has_a_stored_result():
    kinds = map(find_kind, all_kinds())
    computing = {kind.kind for kind in kinds if kind.run is not Stage.run and not kind.timed}
    assert computing - OUTSIDE <= {step["kind"] for step in STORED["steps"].values()}
