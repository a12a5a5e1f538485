"""Picks one model by a declared rule, on a `kld` stage that is the dev split.

The dev text counts as calibration data of the pick, so the gate `disjoint` keeps any later test
text apart from it.
"""

from typing import Annotated

from quantledger.errors import BadInput
from quantledger.schemas.artifact import Relation
from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.choice import Choice, Rule
from quantledger.stages.chosen import Chosen
from quantledger.stages.kld_summary import KldSummary


class Select(Rule):
    kind = "select"
    version = 1
    suffix = ".gguf"

    dev: Annotated[str, Relation.DATA]

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        summary = ancestry.producer.get(self.dev)
        if summary is None or summary.kind != KldSummary.kind:
            raise BadInput(f'stages.{name}.dev: "{self.dev}" is not a kld stage.')
        figures = KldSummary.model_validate(summary.config | summary.names)
        scores = [ancestry.producer[score] for score in figures.scores]
        models = [score.sources(Relation.CANDIDATE)[0] for score in scores]
        if len(set(models)) < len(models):
            raise BadInput(
                f'stages.{name}.dev: "{self.dev}" has variants, which are not files to pick.'
            )
        text = ancestry.producer[f"{self.dev}/windows"].inputs["text"].source
        rule = self.model_dump(exclude={"dev"})
        return {
            f"{name}/choice": Choice(
                **figures.model_dump(include={"names", "scores", "measured_by"}),
                models=models,
                **rule,
            ),
            name: Chosen(choice=f"{name}/choice", models=models, dev_text=text),
        }


KIND = Select
