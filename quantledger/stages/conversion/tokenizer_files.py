"""The parts of tokenizer.json and tokenizer_config.json that reach a GGUF."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt

from quantledger.schemas.base import ByName, Many


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


TokenText = Annotated[str | None, BeforeValidator(_content)]


class AddedToken(BaseModel):
    content: str
    special: bool = False


class NumberedToken(AddedToken):
    id: NonNegativeInt


class Step(BaseModel):
    """A pre-tokenizer or a post-processor, or a sequence of them."""

    type: str
    pretokenizers: "list[Step]" = []
    processors: "list[Step]" = []
    add_prefix_space: bool = False
    use_regex: bool = True
    individual_digits: bool = False
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    single: list[dict[str, dict[str, Any]]] = []

    def flattened(self) -> "list[Step]":
        if self.type != "Sequence":
            return [self]
        return [
            inner for step in self.pretokenizers + self.processors for inner in step.flattened()
        ]


class TokenModel(BaseModel):
    type: str | None = None
    vocab: ByName[NonNegativeInt] | list[Any] = Field(union_mode="left_to_right")
    merges: Many[str] | Many[tuple[str, str]] = Field([], union_mode="left_to_right")
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class TokenizerJson(BaseModel):
    model: TokenModel
    added_tokens: Many[NumberedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def splitting(self) -> list[Step]:
        return self.pre_tokenizer.flattened() if self.pre_tokenizer else []


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[NonNegativeInt, AddedToken] = {}
    bos_token: TokenText = None
    eos_token: TokenText = None
    unk_token: TokenText = None
    sep_token: TokenText = None
    pad_token: TokenText = None
    mask_token: TokenText = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    chat_template: str | list[NamedTemplate] | None = None
