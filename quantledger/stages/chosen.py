"""Copies the model that a choice picked, so that later stages can name it before it is known."""

import shutil
from pathlib import Path
from typing import Annotated

from quantledger.errors import BadInput
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject
from quantledger.stages.base import Job, Stage
from quantledger.stages.choice import ChoiceMetrics


class Chosen(Stage):
    kind = kinds.CHOSEN
    version = 1
    suffix = ".gguf"

    choice: Annotated[str, Relation.DATA]
    models: Annotated[list[str], Relation.WEIGHTS]
    dev_text: Annotated[str, Relation.CALIBRATION]

    def sides_from(self) -> str:
        return self.models[0]

    def run(self, job: Job) -> JsonObject:
        choice = ChoiceMetrics.model_validate_json(job.paths[self.choice].read_bytes())
        index = [entrant.name for entrant in choice.entrants].index(choice.chosen)
        path, artifact = job.paths[self.models[index]], job.artifacts[self.models[index]]
        for name in [member.name for member in artifact.members] or [path.name]:
            if not name.startswith(path.name):
                raise BadInput(f"{path} is split. Join it with llama-gguf-split to select it.")
            shutil.copyfile(
                path.with_name(name), Path(f"{job.output}{name.removeprefix(path.name)}")
            )
        return {"chosen": choice.chosen, "size": artifact.size}


KIND = Chosen
