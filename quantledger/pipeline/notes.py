"""Records of events that are not stages: an override, or an import."""

from pathlib import Path

from quantledger.ledger import environment
from quantledger.ledger.keys import key_of, recipe_of
from quantledger.ledger.redact import Redactor
from quantledger.pipeline.executor import new_attempt_id, now
from quantledger.schemas.base import JsonObject
from quantledger.schemas.environment import Identity
from quantledger.schemas.record import NO_PREVIOUS, Attempt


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
