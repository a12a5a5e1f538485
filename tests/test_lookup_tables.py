"""A table that is looked up by a `Literal` must grow with it, and no type checker sees to that."""

from typing import get_args

import pytest

from quantledger.gates import evidence, freshness
from quantledger.schemas.outside import DumpLayout
from quantledger.schemas.record import Outcome
from quantledger.schemas.speed import Api
from quantledger.stages.evidence import Flag
from quantledger.stages.outside import command_engine
from quantledger.stages.sweeping import subjects


@pytest.mark.parametrize(
    ("table", "words", "handled_apart"),
    [
        (freshness._ENDINGS, Outcome, ["succeeded"]),
        (evidence._UNFIT, Flag, []),
        (subjects._SERVERS, Api, ["embedded"]),
        (command_engine._STORED_AS, DumpLayout.model_fields["dtype"].annotation, []),
    ],
)
def test_a_table_has_every_word_of_its_type(table, words, handled_apart):
    assert {*table, *handled_apart} == set(get_args(words))
