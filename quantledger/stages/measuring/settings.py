"""The settings that say how documents are cut into windows."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from quantledger.stages.base import Stage

NGRAM = 16
NgramLength = Annotated[int, Field(ge=1, le=1024)]


class CutsWindows(Stage):
    ctx: int | None = Field(512, ge=2)
    """Tokens in a window. None makes each document one window."""
    prompt: int = Field(default_factory=lambda settings: (settings.get("ctx") or 0) // 2, ge=0)
    """How many of them are context only. Half, by default."""
    windows: int | None = Field(None, ge=1)
    """At most this many, shared equally between the domains."""
    spacing: Literal["consecutive", "even"] = "consecutive"
    """Whether a limited number come from the start of each domain, or from all over it."""
    tail: bool = False
    """Also keep the shorter window that ends a document, if it is longer than `prompt`."""

    @model_validator(mode="after")
    def _leaves_tokens_to_score(self) -> Self:
        if self.ctx is not None and self.prompt >= self.ctx:
            raise ValueError(f"prompt ({self.prompt}) must be less than ctx ({self.ctx})")
        return self

    def window_settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(CutsWindows.model_fields))


class MayTokenize(Stage):
    """A step that reads text through the engine's tokenizer, or token ids without the engine."""

    @property
    def uses_engine(self) -> bool:  # type: ignore[override]
        return vars(self)["tokenizer"] is not None
