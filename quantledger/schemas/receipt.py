"""A receipt: an in-toto Statement in a DSSE envelope."""

from typing import Final, Literal

from pydantic import Field

from quantledger.schemas.artifact import Artifact, RelativePath
from quantledger.schemas.base import ByName, Many, Model, Sha256
from quantledger.schemas.gates import Verdict
from quantledger.schemas.protocol import Protocol
from quantledger.schemas.record import Head, Record

PAYLOAD_TYPE: Final = "application/vnd.in-toto+json"
STATEMENT_TYPE: Final = "https://in-toto.io/Statement/v1"
AUDIT_TYPE: Final = "urn:quantledger:audit:v1"
SIGNED_FILES_TYPE: Final = "urn:quantledger:signed-files:v1"
MAX_SIGNATURES = 100


class Signature(Model, extra="ignore"):
    keyid: str | None = None
    sig: str


class Envelope(Model, extra="ignore"):
    payloadType: Literal["application/vnd.in-toto+json"]
    payload: str
    """The Statement's JSON, in base64."""
    signatures: list[Signature] = Field(max_length=MAX_SIGNATURES)


class Digests(Model, extra="ignore"):
    sha256: Sha256


class Subject(Model, extra="ignore"):
    name: RelativePath
    digest: Digests


class Statement(Model, extra="ignore"):
    """in-toto has readers ignore the fields that they do not know. The predicate is ours."""

    type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: Many[Subject] = Field(min_length=1)


class AuditPredicate(Model):
    tool: str
    protocol: Protocol
    artifacts: ByName[Artifact]
    """Each named file as it was when the gates were judged."""
    records: Many[Record]
    evidence: dict[str, Sha256]
    """From step name to the hash of its record."""
    origins: dict[Sha256, str]
    """For the records that were imported from another ledger."""
    scorings: dict[str, int] = {}
    """How often the ledger has seen each test split scored."""
    head: Head | None
    verdicts: Many[Verdict]
    digest: Sha256
    """Of the canonical JSON of the Statement without this field."""


class Receipt(Statement):
    predicateType: Literal["urn:quantledger:audit:v1"]
    predicate: AuditPredicate


class SignedFilesPredicate(Model):
    tool: str


class SignedFiles(Statement):
    """A detached signature: it vouches for the subjects and says nothing else."""

    predicateType: Literal["urn:quantledger:signed-files:v1"]
    predicate: SignedFilesPredicate
