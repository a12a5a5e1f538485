"""The user's own engines and llama.cpp programs, as a plan declares them."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.explain import suggest
from quantledger.schemas.program import Argument, MetricSource, Program, VariableName
from quantledger.schemas.protocol import Link

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = ("model", "tokens", "logits", "ctx", "n_prompt", "n_gen", "threads")
_LLAMA_CPP_PREFIXES = ("LLAMA_", "GGML_")
_Preset = Literal["strata", "llama-perplexity"]


class Outside(Model, coerce_numbers_to_str=True):
    args: list[Argument] = []
    """Added to the command line."""
    env: dict[VariableName, Argument] = {}
    """An empty value unsets the variable."""
    inputs: Strings = []
    """Inputs of the plan that it reads and that no argument names, such as its libraries."""

    def declared(self) -> Program:
        """What enters the key."""
        raise NotImplementedError

    def links(self, role: str) -> dict[str, Link]:
        return {
            f"{role}.inputs[{index}]": Link(source=name, relation=Relation.DATA)
            for index, name in enumerate(self.inputs)
        }


class LlamaTool(Outside):
    """A program of llama.cpp. We write its command line."""

    program: Argument = Field(min_length=1)

    def declared(self) -> Program:
        return Program(argv=[self.program, *self.args], env=self.env, inherits=_LLAMA_CPP_PREFIXES)


def _tool_table(value: object) -> object:
    return {"program": value} if isinstance(value, str) else value


LlamaToolSpec = Annotated[LlamaTool, BeforeValidator(_tool_table)]


class PerplexityTool(LlamaTool):
    preset: Literal["llama-perplexity"]
    program: Argument = Field("llama-perplexity", min_length=1)


class DumpLayout(Model):
    """Little-endian rows of one logit per token of the vocabulary."""

    header_bytes: int = Field(0, ge=0)
    dtype: Literal["float32", "float16", "bfloat16", "float64"] = "float32"
    first_row: Literal["last-prompt", "first-generated", "start"] = "last-prompt"
    """The token that the engine had just read when it computed the first row."""
    check_alignment: bool = True


class CommandEngine(Outside):
    """A program that is run once for each window."""

    argv: list[Argument] = Field(min_length=1)
    inherits: Strings = []
    """Prefixes of the variables that it reads."""
    side: Strings = []
    """Suffixes of the files that it looks for beside a model."""
    dump: DumpLayout = DumpLayout()
    metrics: dict[str, MetricSource] = {}

    @model_validator(mode="after")
    def _reads_the_model_and_the_tokens(self) -> Self:
        for name in sorted(self.placeholders - set(_PLACEHOLDERS)):
            raise ValueError(f"{{{name}}} is not a placeholder.{suggest(name, _PLACEHOLDERS)}")
        for name in sorted({"model", "tokens"} - self.placeholders):
            raise ValueError(f"argv must hold {{{name}}}")
        return self

    @property
    def placeholders(self) -> set[str]:
        texts = [*self.argv, *self.args, *self.env.values()]
        return {name for text in texts for name in PLACEHOLDER.findall(text)}

    def declared(self) -> Program:
        return Program(argv=[*self.argv, *self.args], env=self.env, inherits=tuple(self.inherits))


class _Strata(Model, extra="allow"):
    """Any other key is a `CommandEngine`'s."""

    preset: Literal["strata"]
    program: str = "strata_window_cli"
    ple_gguf: str
    n_expert: int = Field(gt=0)
    ctx: int | None = Field(None, gt=0)

    def table(self) -> dict[str, Any]:
        argv = [self.program, "--metal-gguf", "{model}", "--ple-gguf", self.ple_gguf]
        argv += ["--tokens-file", "{tokens}", "--n-expert", str(self.n_expert)]
        argv += ["--ctx", str(self.ctx or "{ctx}"), "--n-prompt", "{n_prompt}"]
        argv += ["--n-gen", "{n_gen}", "--logits-out", "{logits}"]
        preset = {"argv": argv, "inherits": ["STRATA_METAL_"], "side": [".experts"]}
        return preset | (self.model_extra or {})


def _expand_preset(table: object) -> object:
    """Records then hold the command line itself, which no later change to a preset can alter."""
    if not isinstance(table, dict) or "preset" not in table:
        return table
    if (preset := table["preset"]) not in get_args(_Preset):
        raise ValueError(f'there is no preset "{preset}".{suggest(str(preset), get_args(_Preset))}')
    return _Strata.model_validate(table).table()


def _family(engine: object) -> str:
    """In brackets, which keeps the tag out of messages."""
    keys = vars(engine) if isinstance(engine, Model) else engine
    if not isinstance(keys, dict):
        return "[embedded]"
    if keys.get("preset") == "llama-perplexity":
        return "[perplexity]"
    outside = {"preset", *CommandEngine.model_fields}
    return "[command]" if keys.keys() & outside else "[embedded]"


CommandEngineSpec = Annotated[CommandEngine, BeforeValidator(_expand_preset)]
LogitEngine = Annotated[
    Annotated[EngineSettings, Tag("[embedded]")] | Annotated[CommandEngineSpec, Tag("[command]")],
    Discriminator(_family),
]
Engine = Annotated[
    Annotated[EngineSettings, Tag("[embedded]")]
    | Annotated[CommandEngineSpec, Tag("[command]")]
    | Annotated[PerplexityTool, Tag("[perplexity]")],
    Discriminator(_family),
]
