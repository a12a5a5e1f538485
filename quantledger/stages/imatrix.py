"""The importance matrix: the mean square of every input channel of every weight."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from quantledger.formats.gguf_header import read_tensors
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.outside import LlamaToolSpec
from quantledger.stages.base import Job
from quantledger.stages.outside.base import MayRunOutside

if TYPE_CHECKING:
    from quantledger.formats.imatrix import ImportanceMatrix


class ImatrixMetrics(Model):
    windows: int
    tokens: int
    tensors: int
    unseen_tensors: list[str]
    """Matrices of the model's layers that no token was multiplied by."""
    silent_channels: int
    """Input channels that were zero for every token."""
    experts: int
    """Counted once for each tensor that holds them."""
    unrouted_experts: int
    fewest_expert_tokens: int | None
    coverage: float
    """The share of the layers' matrices, each expert's apart, that saw a token."""


class ImatrixOptions(MayRunOutside):
    """Shared with `quantize`, which can make its own matrix."""

    model: Annotated[str, Relation.WEIGHTS]
    ctx: int = Field(512, ge=2)
    tokens: int = Field(131_072, ge=2)
    """At most this many, sampled evenly from a longer text."""
    include_output: bool = False
    """Cover output.weight too, which costs the time to compute all logits."""
    engine: EngineSettings = EngineSettings()
    llama_imatrix: LlamaToolSpec | None = None
    """The user's own program, to run instead of the embedded engine."""

    @model_validator(mode="after")
    def _one_window_fits(self) -> Self:
        if self.tokens < self.ctx:
            raise ValueError(f"tokens = {self.tokens} is less than one window of ctx = {self.ctx}")
        if self.llama_imatrix and self.engine != EngineSettings():
            raise ValueError("`engine` sets the embedded engine; give llama_imatrix `args` instead")
        return self


class Imatrix(ImatrixOptions):
    kind = "imatrix"
    version = 2
    suffix = ".gguf"

    calibration: Annotated[Strings, Relation.CALIBRATION, Field(min_length=1)]

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.model in paths:
            read_tensors(paths[self.model])

    def run(self, job: Job) -> ImatrixMetrics:
        from quantledger.stages.outside.quantizing import run_imatrix

        path = job.paths[self.model]
        matrices = {name for name, info in read_tensors(path).items() if len(info.shape) > 1}
        layers = {name for name in matrices if name.startswith("blk.") and name.endswith("weight")}
        head = matrices & {"output.weight"} if self.include_output else set()
        texts = [job.paths[name] for name in self.calibration]
        count = self.tokens // self.ctx
        if self.llama_imatrix:
            matrix = run_imatrix(self.llama_imatrix, job, path, texts, self.ctx, count, bool(head))
        else:
            matrix = self._embedded(job, texts, count, layers | head)

        seen = matrix.weights
        unseen = sorted(layers - seen.keys())
        counts = [entry.counts.ravel().tolist() for entry in seen.values()]
        routed = [int(tokens) for each in counts if len(each) > 1 for tokens in each]
        parts = sum(map(len, counts))
        return ImatrixMetrics(
            windows=matrix.windows,
            tokens=matrix.windows * self.ctx,
            tensors=len(seen),
            unseen_tensors=unseen,
            silent_channels=sum(int((entry.importance() == 0).sum()) for entry in seen.values()),
            experts=len(routed),
            unrouted_experts=routed.count(0),
            fewest_expert_tokens=min(routed, default=None),
            coverage=(parts - routed.count(0)) / (parts + len(unseen)),
        )

    def _embedded(
        self, job: Job, texts: list[Path], count: int, weights: set[str]
    ) -> "ImportanceMatrix":
        from quantledger.formats.imatrix import ImportanceMatrix, write_imatrix
        from quantledger.runners import engine
        from quantledger.runners.engine.activations import collect_activations
        from quantledger.stages.calibration import calibration_windows

        path = job.paths[self.model]
        windows = calibration_windows(texts, engine.Tokenizer(path), self.ctx, count)
        with engine.Model(path, self.engine, job.threads) as model:
            seen = collect_activations(model, windows, weights, job.progress)
        write_imatrix(job.output, matrix := ImportanceMatrix(seen, len(windows)), self.ctx)
        return matrix


KIND = Imatrix
