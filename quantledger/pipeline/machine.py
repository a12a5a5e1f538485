"""The parts of this machine that enter a step's key."""

import importlib.util
import os
import platform
import shutil
import sys
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from quantledger.errors import StageFailed
from quantledger.formats.strict_json import digest_json
from quantledger.ledger.cache import Cache
from quantledger.ledger.hashing import hash_files
from quantledger.ledger.redact import Redactor, is_secret_name
from quantledger.schemas.engine import EngineBuild
from quantledger.schemas.environment import Identity
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage
from quantledger.stages.command import Command

_ENGINE_PREFIXES = ("GGML_", "LLAMA_")
# Read by llama.cpp's programs, or by its loader, and never by the library.
_NOT_THE_ENGINES = ("LLAMA_ARG_", "LLAMA_CACHE", "LLAMA_CPP_", "LLAMA_LOG_")
_DESCRIBE = "from quantledger.runners.engine import describe; print(describe().model_dump_json())"


class Machine:
    def __init__(self, root: Path, cache: Cache) -> None:
        self._root, self._cache = root, cache

    def identity(self, stage: Stage) -> Identity | None:
        """None if the engine or the program is not installed, so there is nothing to compare."""
        if isinstance(stage, Command):
            return self._program_identity(stage)
        return self._engine_identity if stage.uses_engine else Identity()

    def _program_identity(self, command: Command) -> Identity | None:
        name = command.argv[0]
        if "/" in name:
            return Identity()
        folders = os.get_exec_path({**os.environ, **command.env})
        found = shutil.which(name, path=os.pathsep.join(str(self._root / each) for each in folders))
        if found is None:
            return None
        return Identity(programs={name: hash_files([Path(found)], self._cache)[Path(found)]})

    @cached_property
    def engine_libraries(self) -> dict[str, str]:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            return {}
        folder = os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).parent / "lib"
        paths = [path for path in Path(folder).glob("lib*") if path.suffix in (".so", ".dylib")]
        return {
            path.name: sha256 for path, sha256 in sorted(hash_files(paths, self._cache).items())
        }

    @cached_property
    def _engine_identity(self) -> Identity | None:
        if not self.engine_libraries:
            return None
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_ENGINE_PREFIXES)
            and not name.startswith(_NOT_THE_ENGINES)
            and not is_secret_name(name)
        }
        devices = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" in name}
        # Asking the engine takes a child process and most of a second, so ask once per build.
        memo = digest_json([self.engine_libraries, variables, devices, platform.node()])
        build = self._cache.memo(memo)
        if build is None:
            self._cache.keep_memo(memo, build := _ask_engine())
        return Identity(
            engine=EngineBuild.model_validate_json(build),
            variables=Redactor(self._root).value(variables),
        )


def _ask_engine() -> str:
    from quantledger.runners.watchdog import watch

    printed = {1: bytearray(), 2: bytearray()}
    with TemporaryDirectory() as folder:
        ended = watch(
            [sys.executable, "-P", "-c", _DESCRIBE],
            cwd=Path(folder),
            env=os.environ,
            limits=Limits(timeout=300),
            log=Path(folder, "log"),
            on_output=lambda stream, data: printed[stream].extend(data),
        )
    if ended.exit_status != 0:
        last = printed[2].decode(errors="replace").strip().rpartition("\n")[2]
        raise StageFailed(f"The engine does not start: {ended.trip.reason if ended.trip else last}")
    return printed[1].decode().splitlines()[-1]
