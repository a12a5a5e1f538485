"""Records of events that are not stages: an override, a freeze or an import."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

from quantledger.ledger import environment
from quantledger.ledger.keys import key_of, recipe_of
from quantledger.ledger.redact import Redactor
from quantledger.schemas.base import JsonObject
from quantledger.schemas.environment import Identity
from quantledger.schemas.record import NO_PREVIOUS, Attempt


def new_attempt_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def note(kind: str, config: JsonObject, root: Path) -> Attempt:
    config = Redactor(root).value(config)
    draft = Attempt(
        id=new_attempt_id(),
        stage=kind,
        kind=kind,
        version=1,
        config=config,
        chosen=config,
        inputs={},
        key=NO_PREVIOUS,
        environment=environment.capture(root, Identity(), {}, threads=1),
        started=now(),
        outcome="succeeded",
    )
    return draft.model_copy(update={"key": key_of(recipe_of(draft, {}), Identity())})
