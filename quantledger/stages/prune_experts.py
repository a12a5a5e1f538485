"""prune-experts: a mixture of experts with only those that calibration text is most routed to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import TYPES
from quantledger.formats.gguf_copy import Excerpt, write_proven_copy
from quantledger.formats.gguf_header import Header, read_model
from quantledger.formats.gguf_metadata import encode_value
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.stages.base import Ancestry, Job, Stage
from quantledger.stages.imatrix import Imatrix, ImatrixOptions
from quantledger.stages.model_files import side_digests

# Each of these has one entry for each expert along its outermost axis.
_PER_EXPERT = re.compile(
    r"blk\.(\d+)\.(ffn_gate_inp\.(weight|bias)|(ffn_(gate|up|down|gate_up)_exps|exp_probs_b\w*)\.\w+)"
)
# These refer to experts by number in some other way.
_UNSUPPORTED = re.compile(r"tid2eid|_chexps|ffn_exp_embd|ffn_(gate|up|down)\.\d")


class LayerPruning(Model):
    layer: int
    kept: list[int]
    """The old numbers of its experts, in their new order."""
    covered: float | None
    """Their share of its routing mass. None if no token reached it, and the first were kept."""
    dominant: int | None
    """The old number of an expert that was kept for the size of its activations."""


class PruneMetrics(Model):
    experts: int
    kept: int
    least_covered: float
    mean_covered: float
    size: int
    source_size: int
    layers: list[LayerPruning]


@dataclass(frozen=True)
class _Mixture:
    model: Header
    count_key: str
    experts: int
    used: int
    """By each token."""
    layer_of: dict[str, int]
    """For each tensor to slice."""


@dataclass(frozen=True)
class _Routing:
    """Of one layer."""

    tokens: list[float]
    """How many went to each expert."""
    dominant: int | None
    """An expert with over half of the layer's squared activations.

    However few tokens it gets, later layers rely on the huge values that it gives them.
    """

    def kept(self, count: int) -> list[int]:
        experts = range(len(self.tokens))
        ranked = sorted(experts, key=lambda each: (each != self.dominant, -self.tokens[each]))
        return sorted(ranked[:count])

    def covered(self, count: int) -> float:
        return sum(self.tokens[expert] for expert in self.kept(count)) / sum(self.tokens)


class PruneExperts(ImatrixOptions):
    """An importance matrix counts the tokens of each expert, so it serves as routing statistics."""

    kind = "prune-experts"
    version = 1
    suffix = ".gguf"

    calibration: Annotated[Strings, Relation.CALIBRATION] = []
    imatrix: Annotated[str | None, Relation.WEIGHTS] = None
    share: float | None = Field(None, gt=0, le=1)
    """Keep the fewest experts that cover this share of the routing mass in every layer."""
    keep: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if bool(self.calibration) == bool(self.imatrix):
            raise ValueError("give one of calibration and imatrix")
        if (self.share is None) == (self.keep is None):
            raise ValueError("give one of share and keep")
        return self

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        matrix = self.imatrix or f"{name}/imatrix"
        last = PruneExperts(model=self.model, imatrix=matrix, share=self.share, keep=self.keep)
        if self.imatrix:
            return {name: last}
        return {matrix: Imatrix(**self.model_dump(include={*Imatrix.model_fields})), name: last}

    @property
    def uses_engine(self) -> bool:  # type: ignore[override]
        return bool(self.calibration) and super().uses_engine

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.model in paths:
            self._mixture(paths[self.model])

    def run(self, job: Job) -> PruneMetrics:
        if self.imatrix is None:
            raise NotImplementedError("with calibration, prune-experts runs only as its steps")
        mixture = self._mixture(job.paths[self.model])
        model = mixture.model
        if side_digests(job.artifacts[self.model]):
            raise BadInput(f"{model.path} has side files, and experts in them cannot be pruned")
        routed = _read_routing(job.paths[self.imatrix], mixture)
        keep = self.keep or self._fewest(routed, mixture)
        layers = {
            layer: LayerPruning(
                layer=layer,
                kept=routed[layer].kept(keep) if layer in routed else list(range(keep)),
                covered=routed[layer].covered(keep) if layer in routed else None,
                dominant=routed[layer].dominant if layer in routed else None,
            )
            for layer in sorted(set(mixture.layer_of.values()))
        }
        tensors = [
            Excerpt.picked(tensor, layers[mixture.layer_of[name]].kept)
            if name in mixture.layer_of
            else Excerpt.whole(tensor)
            for name, tensor in model.tensors.items()
        ]
        metadata = {**model.metadata.encoded, mixture.count_key: encode_value(keep)}
        metadata.pop("general.size_label", None)  # such as "32x80M"
        sha256 = write_proven_copy(
            job.output, metadata, tensors, job.threads, job.progress, model.alignment
        )
        job.hashed(job.output, sha256)
        covered = [each.covered for each in layers.values() if each.covered is not None]
        return PruneMetrics(
            experts=mixture.experts,
            kept=keep,
            least_covered=min(covered),
            mean_covered=sum(covered) / len(covered),
            size=job.output.stat().st_size,
            source_size=job.artifacts[self.model].size,
            layers=list(layers.values()),
        )

    def _fewest(self, routed: Mapping[int, _Routing], mixture: _Mixture) -> int:
        for keep in range(mixture.used, mixture.experts):
            covered = min(routing.covered(keep) for routing in routed.values())
            if covered >= (self.share or 1):
                return keep
        raise BadInput(
            f"A share of {self.share} takes all {mixture.experts} experts of {mixture.model.path}: "
            f"with one fewer, a layer keeps {covered:.4f}. Give a lower share, or `keep`."
        )

    def _mixture(self, path: Path) -> _Mixture:
        model = read_model(path)
        prefix = f"{model.metadata.get('general.architecture')}.expert"
        experts, used = (model.metadata.get(f"{prefix}_{key}") for key in ("count", "used_count"))
        used = max(used, default=None) if isinstance(used, list) else used
        matches = {name: found for name in model.tensors if (found := _PER_EXPERT.fullmatch(name))}
        if not (matches and isinstance(experts, int) and isinstance(used, int) and used > 0):
            raise BadInput(f"{path} is not a mixture of experts")
        if model.metadata.get(f"{prefix}_group_count") not in (None, 0, 1):
            raise BadInput(f"{path} routes to groups of experts, which pruning would break up")
        for name, tensor in model.tensors.items():
            sliceable = tensor.type_id in TYPES and tensor.shape[-1:] == (experts,)
            if _UNSUPPORTED.search(name) or (name in matches and not sliceable):
                raise BadInput(f"{path} holds {name}, which cannot be sliced by expert")
        if not used <= (self.keep or used) < experts:
            raise BadInput(
                f"{path} sends each token to {used} of its {experts} experts, "
                f"so at least {used} and fewer than {experts} must be kept"
            )
        layer_of = {name: int(found[1]) for name, found in matches.items()}
        return _Mixture(model, f"{prefix}_count", experts, used, layer_of)


def _read_routing(path: Path, mixture: _Mixture) -> dict[int, _Routing]:
    """For each layer that saw any token."""
    from quantledger.formats.imatrix import read_imatrix

    routed = {}
    for name, seen in read_imatrix(path).weights.items():
        if name in mixture.layer_of and name.endswith("ffn_down_exps.weight"):
            if seen.counts.size != mixture.experts:
                raise BadInput(
                    f"The importance matrix {path} has {seen.counts.size} counts for {name}, and "
                    f"{mixture.model.path} has {mixture.experts} experts. It is for another model, "
                    "or in the older .dat format, which does not count by expert."
                )
            if seen.counts.any():
                energy = seen.squares.sum(axis=1, dtype=float)
                dominant = int(energy.argmax()) if energy.max() > energy.sum() / 2 else None
                routed[mixture.layer_of[name]] = _Routing(seen.counts.ravel().tolist(), dominant)
    if not routed:
        raise BadInput(f"The importance matrix {path} covers no expert of {mixture.model.path}")
    return routed


KIND = PruneExperts
