"""The `.quantledger` folder: the ledger, and what stays on this machine."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from quantledger.ledger.cache import Cache
from quantledger.ledger.store import Ledger

WORKSPACE_NAME = ".quantledger"
LEDGER_NAME = "ledger.sqlite"


class Workspace:
    def __init__(self, path: Path, *, create: bool = False) -> None:
        """Without `create`, a workspace that does not exist is empty, and is not made."""
        self.path = path.resolve()
        self.attempts = self.path / "attempts"
        self.results = self.path / "results"
        """Outputs that only other steps read, by key."""
        self.superseded = self.path / "superseded"
        """Outputs that a later result replaced, by sha256."""
        self.salvaged = self.path / "salvaged"
        """What stood at an output's path when a killed run was undone."""
        self.checkpoints = self.path / "checkpoints"
        """What unfinished steps have saved, by key."""
        self.logs = self.path / "logs"
        if create and not self.path.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            # Logs and results can hold prompts. The ledger alone is fit to be shared.
            (self.path / ".gitignore").write_text(f"*\n!{LEDGER_NAME}\n")
        self.exists = create or (self.path / LEDGER_NAME).exists()
        self.ledger = Ledger(self.path / LEDGER_NAME if self.exists else None)
        self.cache = Cache(self.path / "cache.sqlite" if self.exists else None)

    @classmethod
    def open(cls, chosen: Path | None, root: Path, *, create: bool = False) -> Self:
        return cls(chosen or root / WORKSPACE_NAME, create=create)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.ledger.close()
        self.cache.close()

    def own_entries(self, folder: Path) -> list[Path]:
        """Only what we would have named so: the workspace may be a folder that the user shares."""
        entries = [] if folder.is_symlink() else sorted(folder.glob("*"))
        return [
            entry for entry in entries if re.fullmatch(r"[0-9a-f]{16}|[0-9a-f]{64}", entry.name)
        ]

    def lock_path(self, name: str) -> Path:
        return self.path / "locks" / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]

    @contextmanager
    def locked(
        self, names: Iterable[str], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """The system frees these locks when their holder dies, so none is ever stuck."""
        from filelock import FileLock, Timeout

        with ExitStack() as held:
            for path in sorted({self.lock_path(name) for name in names}):
                lock = FileLock(path)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    on_wait()
                    held.enter_context(lock.acquire())
            yield
