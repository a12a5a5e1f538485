"""A quant of the same types and size that is closer to its reference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Strings
from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.heal_survey import HealSurvey
from quantledger.stages.heal_tensors import HealOptions, HealTensors
from quantledger.stages.sample_text import DEFAULT_TOKENS, SampleText
from quantledger.stages.transplant import Transplant


class Heal(HealOptions):
    kind = "heal"
    version = 1
    suffix = ".gguf"

    calibration: Annotated[Strings, Relation.CALIBRATION] = []
    """By default the quant's own calibration text, or else text that the reference writes."""

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        text, donor = f"{name}/text", f"{name}/tensors"
        steps: dict[str, Stage] = {}
        calibration = self.calibration or ancestry.calibration(self.model)
        if not calibration:
            options = {key: getattr(self, key) for key in HealOptions.model_fields}
            steps[f"{name}/survey"] = HealSurvey(**options)
            # At its defaults, so that a plan's own sample-text stage shares the step.
            tokens = self.tokens if self.tokens > DEFAULT_TOKENS["calibration"] else None
            steps[text] = SampleText(model=self.reference, tokens=tokens, engine=self.engine)
        steps[donor] = HealTensors(**dict(self) | {"calibration": calibration or [text]})
        return steps | {name: self._transplant(donor)}

    def check(self, paths: Mapping[str, Path]) -> None:
        super().check(paths)
        # A base that cannot take the new tensors is refused before they are worked out.
        self._transplant("tensors").check(paths)

    def _transplant(self, donor: str) -> Transplant:
        return Transplant(base=self.model, donor=donor, tensors=self.tensors)


KIND = Heal
