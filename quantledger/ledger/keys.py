"""The digests that name a piece of work, a group of files and a record."""

from collections.abc import Iterable, Mapping

from quantledger.formats.strict_json import digest_json
from quantledger.schemas.artifact import Artifact, Member
from quantledger.schemas.base import JsonObject
from quantledger.schemas.environment import Identity
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Attempt


def recipe_of(work: Step | Attempt, inputs: Mapping[str, Artifact]) -> str:
    """The part of a key that is the same on every machine."""
    digests = {role: artifact.sha256 for role, artifact in inputs.items()}
    return digest_json(
        {"kind": work.kind, "version": work.version, "config": work.chosen, "inputs": digests}
    )


def key_of(recipe: str, identity: Identity) -> str:
    environment = identity.model_dump(mode="json", exclude_defaults=True)
    return digest_json({"recipe": recipe, "environment": environment})


def digest_of_members(members: Iterable[Member]) -> str:
    return digest_json({member.name: member.sha256 for member in members})


def hash_of(record: JsonObject) -> str:
    return digest_json({field: value for field, value in record.items() if field != "hash"})
