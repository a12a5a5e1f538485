"""Hands tasks to dask.distributed workers that share the project's folder. Dask does the rest."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantledger import __version__
from quantledger.errors import BadInput, StageFailed
from quantledger.ledger.cache import Cache
from quantledger.pipeline.children import Ending
from quantledger.pipeline.machine import Machine
from quantledger.pipeline.observer import Observer
from quantledger.pipeline.tasks import Task
from quantledger.schemas.environment import Environment, Identity
from quantledger.stages.base import Stage

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_SECONDS = 20
_POLL_SECONDS = 5


class Cluster(Machine):
    """A step goes only to workers of one identity, the commonest, so that its figures compare."""

    def __init__(self, root: Path, cache: Cache, threads: int | None, address: str) -> None:
        super().__init__(root, cache, threads)
        self._address = address
        self._chosen: dict[str, tuple[Environment, list[str]] | None] = {}

    @cached_property
    def _client(self) -> "Client":
        try:
            from distributed import Client
        except ImportError:
            raise BadInput(
                "--cluster needs Dask, which is not installed.\n"
                '  Run: python -m pip install "quantledger[cluster]"\n'
                "  `quantledger doctor` shows what else is missing."
            ) from None
        try:
            client: Client = Client(self._address, timeout=_CONNECT_SECONDS, set_as_default=False)
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise BadInput(
                f"No Dask scheduler with a worker answers at {self._address}: {error}"
            ) from None
        return client

    def slots(self) -> int:
        return len(self._client.nthreads())

    def identity(self, stage: Stage) -> Identity | None:
        chosen = self._workers(stage)
        return chosen[0].identity if chosen else None

    def environment(self, stage: Stage) -> Environment:
        chosen = self._workers(stage)
        if chosen is None:
            raise BadInput(
                f"No worker has the engine or the program that this {stage.kind} stage needs."
            )
        return chosen[0]

    def perform(self, task: Task, observer: Observer) -> tuple[Ending, Environment | None]:
        """If a worker dies, its watchdog ends the child and Dask gives the task to another."""
        from distributed import KilledWorker

        chosen = self._workers(task.stage)
        assert chosen is not None
        expected, workers = chosen
        # As a partial, or Dask would take the task apart to look for its own futures in it.
        work = partial(_perform, task, self._threads)
        future = self._client.submit(work, key=f"stage-{secrets.token_hex(8)}", workers=workers)
        try:
            while not future.done():
                if not self._client.nthreads().keys() & set(workers):
                    raise StageFailed("Every worker that could run it is gone.")
                with suppress(TimeoutError):
                    future.exception(timeout=_POLL_SECONDS)
            ending, environment = future.result()
        except (KilledWorker, OSError, CancelledError) as error:
            raise StageFailed(f"The cluster lost it: {error}") from None
        finally:
            future.cancel()
        if environment.identity != expected.identity:
            raise StageFailed("The worker's engine or programs changed while the plan ran.")
        return ending, environment

    def _workers(self, stage: Stage) -> tuple[Environment, list[str]] | None:
        programs = [(each.on_path, each.env, each.inherits) for each in stage.programs()]
        needs = repr((stage.uses_engine, stage.timed, programs))
        if needs not in self._chosen:
            self._chosen[needs] = self._commonest(stage)
        return self._chosen[needs]

    def _commonest(self, stage: Stage) -> tuple[Environment, list[str]] | None:
        found = self._client.run(_environment, self._root, stage, self._threads)
        by_identity = defaultdict(list)
        for address in filter(found.get, sorted(found)):
            if found[address].packages["quantledger"] != __version__:
                raise BadInput(f"The worker {address} has another version of quantledger.")
            by_identity[found[address].identity.model_dump_json()].append(address)
        alike = max(map(by_identity.__getitem__, sorted(by_identity)), key=len, default=None)
        return (found[alike[0]], alike) if alike else None

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()


@contextmanager
def _this_worker(root: Path, threads: int | None, worker: Any) -> Iterator[Machine]:
    if not root.is_dir():
        raise BadInput(
            f"The worker {worker.address} cannot see {root}. All must share that folder."
        )
    # Inode numbers mean nothing on another machine, so each worker has a cache of its own.
    with closing(Cache(Path(worker.local_directory, "quantledger.sqlite"))) as cache:
        yield Machine(root, cache, threads)


def _environment(
    root: Path, stage: Stage, threads: int | None, dask_worker: Any
) -> Environment | None:
    with _this_worker(root, threads, dask_worker) as machine:
        return machine.environment(stage) if machine.identity(stage) else None


class _WhileWanted(Observer):
    """Ends the child when the coordinator has given up on it."""

    def __init__(self, worker: Any) -> None:
        self._task = worker.state.tasks[worker.get_current_task()]

    def beat(self) -> None:
        if self._task.state == "cancelled":
            raise StageFailed("The run that asked for it has ended.")


def _perform(task: Task, threads: int | None) -> tuple[Ending, Environment]:
    from distributed import get_worker

    with _this_worker(task.root, threads, get_worker()) as machine:
        ending, _ = machine.perform(task, _WhileWanted(get_worker()))
        return ending, machine.environment(task.stage)
