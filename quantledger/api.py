"""What the commands do, from Python. Failures raise the errors of `quantledger.errors`."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput, Refused
from quantledger.gates.disjoint import disjoint
from quantledger.pipeline import audits
from quantledger.pipeline import verify as verifier
from quantledger.pipeline.audits import Finished, Judged
from quantledger.pipeline.loading import load_plan
from quantledger.pipeline.observer import Observer
from quantledger.pipeline.opening import open_plan
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.runner import Run
from quantledger.pipeline.single import SinglePlan
from quantledger.pipeline.verify import Verification
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.gates import Cause, DisjointGate
from quantledger.schemas.lock import Lock
from quantledger.schemas.record import Record
from quantledger.stages.registry import find_kind

__all__ = ["Finished", "Judged", "Observer", "Project", "Verification", "verify"]

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Project:
    """A folder with a workspace. Paths given to its methods start from that folder."""

    folder: PathLike = "."
    workspace: PathLike | None = None
    threads: int | None = None
    observer: Observer | None = None

    def run(
        self, plan: PathLike = "audit.toml", *, jobs: int | None = None, cluster: str | None = None
    ) -> Finished:
        """Run what is stale, judge the gates, and write the receipt and the report."""
        with self._open(plan, create=True) as (loaded, workspace):
            run = Run(loaded, workspace, self.observer or Observer(), self.threads, jobs, cluster)
            finished = audits.run_audit(run, Path(plan).stem)
        run.raise_failure()
        return finished

    def status(self, plan: PathLike = "audit.toml") -> dict[str, list[Cause]]:
        """Why each step is stale. An empty list means that it is fresh."""
        with self._open(plan) as (loaded, workspace):
            return {name: each.causes for name, each in audits.status(loaded, workspace).items()}

    def gate(self, plan: PathLike = "audit.toml") -> Judged:
        with self._open(plan) as (loaded, workspace):
            return audits.gate(loaded, workspace)

    def freeze(self, plan: PathLike = "audit.toml", *, reason: str | None = None) -> Lock:
        with self._open(plan, create=True) as (loaded, workspace):
            return audits.freeze_plan(loaded, workspace, reason)[0]

    def stage(self, kind: str, /, **config: Any) -> Record:
        """Run or reuse one stage. The keys are a plan's, with paths where a plan has names."""
        plan = SinglePlan(kind, Path(self.folder))
        naming = find_kind(kind).relations()
        table = {
            key: _named(value, plan) if key in naming else _plain(value)
            for key, value in config.items()
        }
        with Workspace.open(self._workspace, plan.root, create=True) as workspace:
            if kind == "kld" and {"candidates", "reference"} <= table.keys():
                names = table["candidates"]
                plan.declare_from_ledger(
                    [names] if isinstance(names, str) else names, table["reference"], workspace
                )
            run = Run(
                plan.resolve(table | {"kind": kind}),
                workspace,
                self.observer or Observer(),
                self.threads,
            )
            audit = run.go().audit()
        run.raise_failure()
        if faults := disjoint(audit, DisjointGate()).faults:
            raise Refused(faults[0])
        return audit.fresh_record(kind)

    def record(
        self,
        function: Callable[..., Mapping[str, Any] | None],
        *,
        inputs: Mapping[str, PathLike] | None = None,
        output: PathLike | None = None,
        **arguments: Any,
    ) -> Record:
        """Run or reuse a top-level function as a stage, in a watched child that imports its file.

        It is called with each input's path, `output` if one is given, and the arguments, all by
        keyword. It returns its metrics.
        """
        file = inspect.getsourcefile(function)
        if file is None or not Path(file).is_file() or not function.__qualname__.isidentifier():
            raise BadInput(f"{function.__qualname__} must be defined at the top level of a file.")
        return self.stage(
            "function",
            file=os.path.relpath(Path(file).resolve(), Path(self.folder).resolve()),
            name=function.__name__,
            inputs=inputs or {},
            arguments=arguments,
            writes=output and Path(output).suffix,
            output=output,
        )

    @property
    def _workspace(self) -> Path | None:
        return None if self.workspace is None else Path(self.folder, self.workspace)

    def _open(
        self, plan: PathLike, *, create: bool = False
    ) -> AbstractContextManager[tuple[Plan, Workspace]]:
        return open_plan(Path(self.folder, plan), self._workspace, create=create)


def verify(
    receipt: PathLike,
    *,
    key: PathLike | None = None,
    artifacts: PathLike | None = None,
    plan: PathLike | None = None,
) -> Verification:
    demands = verifier.Demands(
        key=None if key is None else Path(key),
        artifacts=None if artifacts is None else os.fspath(artifacts),
        plan=None if plan is None else load_plan(Path(plan)).protocol,
    )
    return verifier.verify(Path(receipt), demands)


def _named(value: Any, plan: SinglePlan) -> Any:
    if isinstance(value, Mapping):
        return {key: plan.input(os.fspath(path)) for key, path in value.items()}
    if isinstance(value, list | tuple):
        return plan.each(map(os.fspath, value))
    return value and plan.input(os.fspath(value))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
