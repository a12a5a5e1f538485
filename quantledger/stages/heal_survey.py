"""Healing's refusals, made before the reference spends a long time writing calibration text."""

from quantledger.schemas.base import JsonObject
from quantledger.stages.base import Job
from quantledger.stages.heal_tensors import HealOptions


class HealSurvey(HealOptions):
    kind = "heal-survey"
    version = 1
    uses_engine = True

    def run(self, job: Job) -> JsonObject:
        from quantledger.stages.healing.run import memory_if_it_fits, surveyed

        with surveyed(self, job) as (model, graph):
            needed = memory_if_it_fits(self, job, model, graph, self.tokens // self.ctx)
        return {"estimated_memory": needed}


KIND = HealSurvey
