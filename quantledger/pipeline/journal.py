"""Makes an attempt all or nothing, whenever the process dies.

The journal is written before any output path is touched. Appending a successful record is the
commit. Whoever finds an attempt's folder, its owner or the next process, concludes it the same
way: finish if it was committed, and otherwise put everything back and record how it ended.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from quantledger.formats import files
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.base import Model
from quantledger.schemas.record import Attempt, Entry

_JOURNAL = "journal.json"


class _Swap(Model):
    path: str
    """From the workspace, so that the project can be moved."""
    displaced: dict[str, str] | None
    """The digests of what stood there, by path below it. None if nothing did."""


class _Notes(Model):
    attempt: Attempt
    swaps: list[_Swap] = []


class Journal:
    def __init__(self, workspace: Workspace, notes: _Notes) -> None:
        self._workspace, self._notes = workspace, notes
        self.folder = workspace.attempts / notes.attempt.id
        self.ending = notes.attempt
        """What is recorded if it concludes without a commit."""

    def clear(self, destinations: Mapping[Path, dict[str, str] | None]) -> None:
        """Move aside what stands at each output path. From here on, the path is the attempt's."""
        swaps = [
            _Swap(
                path=os.path.relpath(path.parent.resolve() / path.name, self._workspace.path),
                displaced=found,
            )
            for path, found in destinations.items()
        ]
        self._notes = _Notes(attempt=self._notes.attempt, swaps=swaps)
        self._write()
        for swap, path, aside in self._places():
            path.parent.mkdir(parents=True, exist_ok=True)
            if swap.displaced is not None:
                files.move(path, aside)

    def _write(self) -> None:
        files.write(self.folder / _JOURNAL, self._notes.model_dump_json().encode())

    def _places(self) -> Iterator[tuple[_Swap, Path, Path]]:
        for index, swap in enumerate(self._notes.swaps):
            path = Path(os.path.normpath(self._workspace.path / swap.path))
            yield swap, path, self.folder / "aside" / str(index)

    def _conclude(self, *, by_owner: bool) -> Entry:
        ledger = self._workspace.ledger
        entry = ledger.of_attempt(self.ending.id)
        if entry and entry.record.outcome == "succeeded":
            self._shelve(entry)
        else:
            self._put_back(by_owner)
            # Before the record is written, since this may be what filled the disk.
            files.remove(self.folder / "scratch")
            entry = entry or ledger.append(self._timed())
        (self.folder / _JOURNAL).unlink()
        files.remove(self.folder)
        return entry

    def _timed(self) -> Attempt:
        """An attempt that was cut off lasted until its last heartbeat."""
        if self.ending.outcome != "interrupted":
            return self.ending
        began = datetime.fromisoformat(self.ending.started).timestamp()
        seconds = max((self.folder / _JOURNAL).stat().st_mtime - began, 0)
        return self.ending.model_copy(update={"seconds": round(seconds, 3)})

    def beat(self) -> None:
        with suppress(OSError):
            os.utime(self.folder / _JOURNAL)

    def _shelve(self, entry: Entry) -> None:
        current = {
            file.sha256 for output in entry.record.outputs.values() for file in output.files()
        }
        for swap, _, aside in self._places():
            for name, sha256 in (swap.displaced or {}).items():
                if sha256 not in current and files.exists(aside / name):
                    shelve(self._workspace, aside / name, sha256)

    def _put_back(self, by_owner: bool) -> None:
        for swap, path, aside in self._places():
            if swap.displaced is not None and not files.exists(aside):
                continue  # never moved, or back already
            # The user may have put it there since a crash, or anything into a folder meanwhile.
            if files.exists(path) and (not by_owner or path.is_dir()):
                _salvage(path, self._workspace.salvaged / self.ending.id / aside.name / path.name)
            elif files.exists(path):
                path.unlink()
            if swap.displaced is not None:
                files.move(aside, path)


def _salvage(path: Path, kept: Path) -> None:
    import logging

    files.move(path, kept)
    logging.getLogger("quantledger").warning("An unfinished run left %s. It is now %s.", path, kept)


def shelve(workspace: Workspace, path: Path, sha256: str) -> None:
    """Keep a superseded output, so that going back to its config costs no work."""
    if path.is_symlink():
        path.unlink()
    else:
        files.move(path, workspace.superseded / sha256)


@contextmanager
def journalled(workspace: Workspace, interrupted: Attempt) -> Iterator[Journal]:
    journal = Journal(workspace, _Notes(attempt=interrupted))
    with workspace.locked([interrupted.id]):
        journal._write()
        ended = threading.Event()

        def keep_beating() -> None:
            while not ended.wait(1):
                journal.beat()

        try:
            threading.Thread(target=keep_beating, daemon=True).start()
            yield journal
        finally:
            ended.set()
            journal.beat()
            journal._conclude(by_owner=True)
            workspace.lock_path(interrupted.id).unlink(missing_ok=True)


class _StillRunning(Exception):
    pass


def _refuse_to_wait() -> None:
    raise _StillRunning


def _read_notes(folder: Path, workspace: Workspace) -> _Notes | None:
    """None if the attempt had not begun, had been concluded, or its journal is damaged."""
    try:
        return _Notes.model_validate_json((folder / _JOURNAL).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        _salvage(folder, workspace.salvaged / folder.name / "attempt")
        return None


def recover(workspace: Workspace) -> list[Entry]:
    """Conclude the attempts whose process has died, and return their records."""
    if not workspace.own_entries(workspace.attempts) or not os.access(workspace.attempts, os.W_OK):
        return []
    concluded = []
    with workspace.locked(["recovery"]):
        for folder in workspace.own_entries(workspace.attempts):
            try:
                with workspace.locked([folder.name], on_wait=_refuse_to_wait):
                    if notes := _read_notes(folder, workspace):
                        concluded.append(Journal(workspace, notes)._conclude(by_owner=False))
                    files.remove(folder)
                    workspace.lock_path(folder.name).unlink(missing_ok=True)
            except _StillRunning:
                continue
    return concluded
