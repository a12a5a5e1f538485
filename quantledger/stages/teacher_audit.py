"""Checks distillation shards: their digests, and that each row is a probability distribution."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from os.path import normpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from quantledger.errors import BadInput, Refused
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation, RelativePath
from quantledger.schemas.base import JsonObject
from quantledger.schemas.evidence import (
    FINDINGS_KEY,
    FIT_FOR_RELEASE,
    Coverage,
    Discrepancy,
    Findings,
)
from quantledger.stages.base import Job, Stage

if TYPE_CHECKING:
    from quantledger.formats.teacher import Manifest

TOLERANCE = 1e-4
_FAULTS = {
    "not_finite": "hold NaN or infinity",
    "positive": "have a log-probability above 0",
    "negative": "have a residual below 0",
    "outside_tolerance": "have a mass that is not 1",
}


@dataclass
class _Tally:
    counts: Counter[str] = field(default_factory=Counter)
    max_error: float = 0.0
    lowest: float = 0.0
    synthetic: list[bool] = field(default_factory=list)


class TeacherAudit(Stage):
    kind = kinds.TEACHER_AUDIT
    version = 1

    shards: Annotated[str, Relation.DATA]
    """The folder that holds the manifest and the files."""
    manifest: RelativePath = "manifest.json"
    tolerance: float = Field(TOLERANCE, gt=0)
    flags: dict[Literal["synthetic"], bool] = {}
    """For data that does not say. It cannot undo what the data says."""

    def run(self, job: Job) -> JsonObject:
        from quantledger.formats.teacher import read_teacher_manifest

        folder = job.paths[self.shards]
        if not folder.is_dir():
            raise BadInput(f"{folder} is a file; give the folder with {self.manifest} in it")
        digests = {member.name: member.sha256 for member in job.artifacts[self.shards].members}
        manifest, synthetic = read_teacher_manifest(folder / self.manifest)
        split_of = self._verified(manifest, folder, digests)

        tallies = {}
        with ThreadPoolExecutor(job.threads) as pool:
            results = pool.map(self._tally, [folder / name for name in split_of])
            for name, tally in zip(split_of, results, strict=True):
                tallies[name] = tally
                job.progress(len(tallies), len(split_of))
        totals, rows = Counter[str](), dict.fromkeys(manifest.splits, 0)
        for name, tally in tallies.items():
            totals.update(tally.counts)
            rows[split_of[name]] += tally.counts["rows"]
            synthetic += tally.synthetic
        for split in [split for split, count in rows.items() if not count]:
            raise Refused(f'The split "{split}" of {folder} holds no rows.')
        max_error = max(tally.max_error for tally in tallies.values())
        self._require_sound(folder, tallies, totals, max_error)

        synthetic += self.flags.values()
        unlisted = {name for name in digests if name.endswith(".safetensors")} - tallies.keys()
        copies = len(tallies) - len({digests[name] for name in tallies})
        findings = Findings(
            flags={
                **FIT_FOR_RELEASE,
                "synthetic": any(synthetic) if synthetic else None,
                "overridden": self.tolerance > TOLERANCE,
            },
            coverage=Coverage(
                expected=len(tallies),
                missing=Discrepancy(count=0, examples=[]),
                extra=Discrepancy(count=len(unlisted), examples=[]),
                repeated=Discrepancy(count=copies, examples=[]),
            ),
        )
        return {
            "files": len(tallies),
            **{name: totals[name] for name in ("rows", "over_1e-6", "over_1e-4", "zero_residuals")},
            "max_mass_error": max_error,
            "lowest_log_probability": min(tally.lowest for tally in tallies.values()),
            "splits": {**rows},
            FINDINGS_KEY: findings.model_dump(),
        }

    def _verified(
        self, manifest: "Manifest", folder: Path, digests: dict[str, str]
    ) -> dict[str, str]:
        """Each listed file's split, by its name in the folder."""
        path, split_of = folder / self.manifest, {}
        for split, shards in manifest.splits.items():
            for shard in shards:
                name = normpath(Path(self.manifest).parent / shard.file)
                if name in split_of:
                    raise Refused(f"{path} lists {shard.file} twice.")
                if name not in digests:
                    raise Refused(f"{path} lists {shard.file}, which is missing.")
                if digests[name] != shard.sha256:
                    raise Refused(
                        f"{folder / name} is not the file that {path} lists\n"
                        f"    listed  sha256:{shard.sha256}\n"
                        f"    found   sha256:{digests[name]}"
                    )
                split_of[name] = split
        if not split_of:
            raise Refused(f"{path} lists no files.")
        return split_of

    def _tally(self, path: Path) -> _Tally:
        import numpy as np

        from quantledger.formats.teacher import ShardFile, synthetic_flags

        shard = ShardFile(path)
        tally = _Tally(synthetic=list(synthetic_flags(shard.metadata)))
        for top, residual in shard.rows():
            lowest, highest = top.min(axis=1), top.max(axis=1)
            finite = np.isfinite(lowest) & np.isfinite(highest) & np.isfinite(residual)
            with np.errstate(over="ignore", invalid="ignore"):
                errors = np.abs(np.exp(top, out=top).sum(axis=1) + residual - 1)[finite]
            found = {
                "not_finite": ~finite,
                "positive": highest[finite] > 0,
                "negative": residual[finite] < 0,
                "outside_tolerance": errors > self.tolerance,
                "over_1e-6": errors > 1e-6,
                "over_1e-4": errors > 1e-4,
                "zero_residuals": residual == 0,
            }
            tally.counts.update({name: int(rows.sum()) for name, rows in found.items()})
            tally.counts["rows"] += len(residual)
            tally.max_error = float(errors.max(initial=tally.max_error))
            tally.lowest = float(lowest[finite].min(initial=tally.lowest))
        return tally

    def _require_sound(
        self, folder: Path, tallies: dict[str, _Tally], totals: Counter[str], max_error: float
    ) -> None:
        lines = [
            f"\n    {totals[fault]:,} {text}, first in "
            + next(name for name, tally in tallies.items() if tally.counts[fault])
            for fault, text in _FAULTS.items()
            if totals[fault]
        ]
        if lines:
            raise Refused(
                f"Of the {totals['rows']:,} rows in {folder}:{''.join(lines)}\n"
                f"    The largest error of mass is {max_error:.3g}; "
                f"the tolerance is {self.tolerance:g}."
            )


KIND = TeacherAudit
