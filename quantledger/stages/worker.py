"""The child process that runs one stage. Standard output carries progress; all else is logged."""

import dataclasses
import gc
import json
import os
import pickle
import sys
from pathlib import Path

from pydantic import BaseModel

from quantledger.errors import QuantledgerError, from_os_error
from quantledger.schemas.base import JsonObject, Model, Sha256
from quantledger.stages.base import Job, Stage

REQUEST_NAME = "request.pickle"
REPLY_NAME = "reply.json"

Digests = dict[str, tuple[int, Sha256]]
"""By the name of an output that the stage has hashed: its mtime in ns then, and its sha256."""


class Reply(Model):
    metrics: JsonObject = {}
    digests: Digests = {}
    error: str | None = None
    exit_status: int = 0


def request(stage: Stage, job: Job, folder: Path) -> list[str]:
    """Leave the job in `folder`, and return the command that does it."""
    (folder / REQUEST_NAME).write_bytes(pickle.dumps((stage, job)))
    # -P: a numpy.py in the user's folder must not shadow the real one.
    return [sys.executable, "-P", "-m", __name__, str(folder)]


def thread_settings(threads: int) -> dict[str, str]:
    """BLAS, numba and the engine each have a pool; one that spins while idle starves the others."""
    return {
        "NUMBA_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": str(threads),
        "OPENBLAS_THREAD_TIMEOUT": "4",
        "OMP_WAIT_POLICY": "passive",
        # But the engine's threads meet after every operation, and sleeping there costs a tenth.
        "GOMP_SPINCOUNT": "20000",
    }


def _work(stage: Stage, job: Job) -> Reply:
    digests: Digests = {}

    def hashed(path: Path, sha256: str) -> None:
        digests[path.name] = path.stat().st_mtime_ns, sha256

    try:
        metrics = stage.run(dataclasses.replace(job, hashed=hashed))
    except (QuantledgerError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        return Reply(error=str(error), exit_status=error.exit_status)
    fields = metrics.model_dump(mode="json") if isinstance(metrics, BaseModel) else metrics
    # NaN and infinity become null: void, which no gate accepts.
    finite = json.loads(json.dumps(fields), parse_constant=lambda _: None)
    return Reply(metrics=finite, digests=digests)


def _main(folder: Path) -> None:
    channel = os.dup(1)
    os.dup2(2, 1)

    def progress(done: float, total: float) -> None:
        os.write(channel, f"{done / total if total else 0:.5f}\n".encode())

    stage, job = pickle.loads((folder / REQUEST_NAME).read_bytes())
    reply = _work(stage, dataclasses.replace(job, progress=progress))
    (folder / REPLY_NAME).write_text(reply.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    # Imports make many objects and no garbage: collecting during them and at exit is wasted.
    gc.set_threshold(100_000)
    _main(Path(sys.argv[1]))
    gc.freeze()
