"""explain: for one prompt, what each model would say next, and whether it then repeats itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field

from quantledger.errors import BadInput
from quantledger.formats.vocabulary import require_same_vocabulary
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.base import Job, Stage

MAX_PROMPT_BYTES = 1 << 20


class Generation(Model):
    loop_score: float
    """The share of its n-grams that repeat an earlier one: 0 for none, near 1 for a tight loop."""
    tokens: int
    ended: bool
    """The model ended its turn before the limit."""
    follows_reference: int
    """How many tokens it wrote before it first differed from the reference."""


class ExplainMetrics(Model):
    loop_score: float
    """The highest among the candidates."""
    prompt_tokens: int
    chat_format: bool
    reference: Generation
    candidates: list[Generation]


class NextToken(Model):
    text: str
    probability: float


class Answer(Model):
    next_tokens: list[NextToken]
    continuation: str


class Explanation(Model):
    """The private output. It holds text, so it is for the terminal and never a record."""

    reference: Answer
    candidates: list[Answer]


class Explain(Stage):
    kind = kinds.EXPLAIN
    version = 1
    suffix = ".json"
    private = True
    uses_engine = True

    reference: Annotated[str, Relation.REFERENCE]
    candidates: Annotated[Strings, Relation.CANDIDATE, Field(min_length=1)]
    prompt: Annotated[str, Relation.DATA]
    """A text file."""
    chat: bool = True
    """Send it as a user's message, if the engine knows the reference's chat template."""
    top: int = Field(5, ge=1, le=100)
    tokens: int = Field(128, ge=1)
    n: int = Field(4, ge=1)
    temperature: float = Field(0.0, ge=0)
    seed: int = Field(0, ge=0)
    """At temperature 0 it only settles ties."""
    engine: EngineSettings = EngineSettings()

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.prompt in paths:
            _read_prompt(paths[self.prompt])
        for name in self.candidates:
            if self.reference in paths and name in paths:
                require_same_vocabulary(paths[self.reference], paths[name])

    def run(self, job: Job) -> ExplainMetrics:
        from quantledger.runners import engine
        from quantledger.stages.generating import generate, loop_score

        self.check(job.paths)
        text = _read_prompt(job.paths[self.prompt])
        tokenizer = engine.Tokenizer(job.paths[self.reference])
        wrapped = tokenizer.chat_prompt(text) if self.chat else None
        prompt = tokenizer.encode(wrapped or text).tolist()
        if tokenizer.bos is not None and prompt[:1] != [tokenizer.bos]:
            prompt.insert(0, tokenizer.bos)

        def spell(tokens: list[int]) -> str:
            return b"".join(map(tokenizer.piece, tokens)).decode(errors="backslashreplace")

        names, runs = [self.reference, *self.candidates], []
        for name in names:
            with engine.Model(job.paths[name], self.engine, job.threads) as model:
                if len(prompt) + self.tokens > model.trained_length:
                    raise BadInput(
                        f"{job.paths[self.prompt]} has {len(prompt):,} tokens, and {self.tokens:,} "
                        f"are to follow, but {model.path} was trained on {model.trained_length:,}"
                    )
                runs.append(generate(model, tokenizer, prompt, self))
            job.progress(len(runs), len(names))

        answers = [
            Answer(
                next_tokens=[
                    NextToken(text=spell([token]), probability=probability)
                    for token, probability in run.likeliest.items()
                ],
                continuation=spell(run.tokens),
            )
            for run in runs
        ]
        explanation = Explanation(reference=answers[0], candidates=answers[1:])
        job.output.write_text(explanation.model_dump_json(), encoding="utf-8")
        reference, *candidates = (
            Generation(
                loop_score=loop_score(run.tokens, self.n),
                tokens=len(run.tokens),
                ended=len(run.tokens) < self.tokens,
                follows_reference=run.shared_start(runs[0]),
            )
            for run in runs
        )
        return ExplainMetrics(
            loop_score=max(each.loop_score for each in candidates),
            prompt_tokens=len(prompt),
            chat_format=wrapped is not None,
            reference=reference,
            candidates=candidates,
        )


def _read_prompt(path: Path) -> str:
    from quantledger.formats.text import SINGLE_FILE_DOMAIN, Document

    if path.is_dir() or path.stat().st_size > MAX_PROMPT_BYTES:
        raise BadInput(f"{path} must be one text file of at most {MAX_PROMPT_BYTES >> 20} MiB")
    text = "".join(Document(path.name, SINGLE_FILE_DOMAIN, path).blocks())
    if not text.strip():
        raise BadInput(f"{path} is empty")
    return text


KIND = Explain
