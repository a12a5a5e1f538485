"""A plan's `hf://` inputs. A commit's bytes never change, so a digest once taken needs no file."""

from quantledger.errors import Refused
from quantledger.pipeline import hub
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.artifact import Artifact


class Downloads:
    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self._plan, self._workspace = plan, workspace
        self._locations: dict[str, Location] = {}

    def last_known(self) -> dict[str, Artifact]:
        """What each address last led to, without asking the hub."""
        known = {
            name: self._remembered(name) or self._recorded(name) for name in self._plan.downloads
        }
        return {name: artifact for name, artifact in known.items() if artifact}

    def current(self, name: str, known: Artifact | None) -> Artifact:
        """What the address leads to now; or what it last did, if the hub cannot be reached."""
        address = hub.Address.parse(self._plan.downloads[name].path)
        protocol = self._plan.protocol
        pinned = protocol.lock or (protocol.arm and protocol.arm.lock)
        if pinned and pinned.pins.get(f"inputs.{name}.path") == address.text:
            commit = str(pinned.pins[f"inputs.{name}.revision"])
            return known if known and known.revision == commit else self._fetch(name, commit)
        if known is None:
            return self._fetch(name, None)
        try:
            revision = known.revision if address.is_pinned else hub.current_revision(address)
        except hub.HubUnreachable:
            return known
        return known if revision == known.revision else self._fetch(name, revision)

    def location(self, name: str, known: Artifact) -> Location:
        if name not in self._locations and self._fetch(name, known.revision).sha256 != known.sha256:
            raise Refused(
                f"The copy of {known.source} in {self._locations[name].path} is not what was"
                " recorded for that commit. Delete it, and it will be downloaded again."
            )
        return self._locations[name]

    def _fetch(self, name: str, revision: str | None) -> Artifact:
        table = self._plan.downloads[name]
        self._locations[name], commit = hub.fetch(table, revision)
        found = describe({name: self._locations[name]}, self._workspace.cache)[name]
        artifact = found.model_copy(update={"source": table.path, "revision": commit})
        if (known := self._remembered(name)) is None or known.revision != commit:
            self._workspace.cache.keep_memo(self._memo(name), artifact.model_dump_json())
        return artifact

    def _memo(self, name: str) -> str:
        return self._plan.downloads[name].model_dump_json(include={"path", "side", "shards"})

    def _remembered(self, name: str) -> Artifact | None:
        memo = self._workspace.cache.memo(self._memo(name))
        return Artifact.model_validate_json(memo) if memo else None

    def _recorded(self, name: str) -> Artifact | None:
        """For a ledger that came without its cache."""
        for step in self._plan.protocol.steps:
            if any(link.source == name for link in step.inputs.values()):
                entry = next(self._workspace.ledger.history(step.name), None)
                for read in entry.record.inputs.values() if entry else ():
                    if read.source == self._plan.downloads[name].path:
                        return Artifact(**read.model_dump(exclude={"name", "relation"}))
        return None
