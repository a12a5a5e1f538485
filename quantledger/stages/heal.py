"""A quant of the same types and size that is closer to its reference."""

from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.heal_tensors import HealOptions, HealTensors
from quantledger.stages.transplant import Transplant


class Heal(HealOptions):
    kind = "heal"
    version = 1
    suffix = ".gguf"

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        donor = f"{name}/tensors"
        return {
            donor: HealTensors(**dict(self)),
            name: Transplant(base=self.model, donor=donor, tensors=self.tensors),
        }


KIND = Heal
