"""What each artifact descends from, and which calibration data went into it."""

from collections.abc import Iterable, Mapping

from quantledger.schemas.artifact import Relation
from quantledger.schemas.protocol import UNKNOWN, Provenance, Step


class Lineage:
    def __init__(self, steps: Iterable[Step], declared: Mapping[str, Provenance]) -> None:
        self.producer: dict[str, Step] = {}
        self._declared = declared
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.producer.update(dict.fromkeys(step.outputs.values(), step))

    def makers(self, step: Step, relation: Relation | None = None) -> list[Step]:
        """The steps that wrote what it reads, in that relation or in any."""
        reads = [link for link in step.inputs.values() if relation in (None, link.relation)]
        return [self.producer[link.source] for link in reads if link.source in self.producer]

    def line(self, name: str) -> list[str]:
        """The artifact itself, then its ancestors, recorded or declared."""
        line, seen = [name], {name}
        for member in line:
            parents = self._sources(member, Relation.WEIGHTS)
            if member in self._declared:
                parents += self._declared[member].derived_from
            for parent in parents:
                if parent not in seen:
                    seen.add(parent)
                    line.append(parent)
        return line

    def calibration(self, name: str) -> list[str]:
        found = []
        for member in self.line(name):
            found += self._sources(member, Relation.CALIBRATION)
            if member in self._declared:
                found += self._declared[member].calibration or []
        return [name for name in dict.fromkeys(found) if name != UNKNOWN]

    def unknown(self, name: str) -> list[str]:
        """The members of its line whose calibration is declared to be unknown."""
        return [member for member, told in self._told(name) if UNKNOWN in (told.calibration or [])]

    def undeclared(self, name: str, reference: str | None) -> list[str]:
        """The members made elsewhere that say nothing of calibration. The reference need not."""
        exempt = set(self.line(reference)) if reference else set()
        silent = [member for member, told in self._told(name) if told.calibration is None]
        return [member for member in silent if member not in exempt]

    def calibration_is_known(self, name: str, reference: str | None) -> bool:
        return not (self.unknown(name) or self.undeclared(name, reference))

    def reference_chain(self, step: Step) -> tuple[list[Step], str | None]:
        """The steps that prepared a measurement's reference, and the model behind them."""
        steps: list[Step] = []
        name = next(iter(step.sources(Relation.REFERENCE)), None)
        while name is not None and (behind := self._sources(name, Relation.REFERENCE)):
            if self.producer[name] in steps:
                break
            steps.append(self.producer[name])
            name = behind[0]
        return steps, name

    def _told(self, name: str) -> list[tuple[str, Provenance]]:
        line = self.line(name)
        return [(member, self._declared[member]) for member in line if member in self._declared]

    def _sources(self, name: str, relation: Relation) -> list[str]:
        return self.producer[name].sources(relation) if name in self.producer else []
