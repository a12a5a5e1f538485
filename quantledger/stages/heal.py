"""A quant of the same types and size that is closer to its reference."""

from collections.abc import Mapping
from pathlib import Path

from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.heal_tensors import HealOptions, HealTensors
from quantledger.stages.transplant import Transplant


class Heal(HealOptions):
    kind = "heal"
    version = 1
    suffix = ".gguf"

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        donor = f"{name}/tensors"
        return {donor: HealTensors(**dict(self)), name: self._transplant(donor)}

    def check(self, paths: Mapping[str, Path]) -> None:
        super().check(paths)
        # A base that cannot take the new tensors is refused before they are worked out.
        self._transplant("tensors").check(paths)

    def _transplant(self, donor: str) -> Transplant:
        return Transplant(base=self.model, donor=donor, tensors=self.tensors)


KIND = Heal
