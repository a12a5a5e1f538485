"""This machine: the parts of it that enter a step's key, and where a task runs by default."""

import importlib.util
import os
import platform
import shutil
import sys
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from quantledger.errors import StageFailed
from quantledger.formats.strict_json import digest_json
from quantledger.ledger.cache import Cache
from quantledger.ledger.hashing import hash_files
from quantledger.ledger.redact import Redactor, is_secret_name
from quantledger.pipeline.observer import Observer
from quantledger.schemas.engine import EngineBuild
from quantledger.schemas.environment import Environment, Identity
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage

if TYPE_CHECKING:
    from quantledger.pipeline.children import Ending
    from quantledger.pipeline.tasks import Task

_ENGINE_PREFIXES = ("GGML_", "LLAMA_")
# Read by llama.cpp's programs, or by its loader, and never by the library.
_NOT_THE_ENGINES = ("LLAMA_ARG_", "LLAMA_CACHE", "LLAMA_CPP_", "LLAMA_LOG_")
_DESCRIBE = "from quantledger.runners.engine import describe; print(describe().model_dump_json())"


class Machine:
    def __init__(self, root: Path, cache: Cache, threads: int | None = None) -> None:
        self._root, self._cache, self._threads = root, cache, threads

    def slots(self) -> int:
        """How many steps run at once, unless the user says."""
        return 1

    def environment(self, stage: Stage) -> Environment:
        from quantledger.ledger.environment import capture, default_threads

        libraries = self.engine_libraries if stage.uses_engine else {}
        identity = self.identity(stage) or Identity()
        return capture(self._root, identity, libraries, self._threads or default_threads())

    def perform(self, task: "Task", observer: Observer) -> "tuple[Ending, Environment | None]":
        """Also returns the environment, if that was not known before."""
        from quantledger.ledger.environment import default_threads
        from quantledger.pipeline.tasks import perform

        return perform(task, self._threads or default_threads(), self._cache, observer), None

    def close(self) -> None:
        pass

    def identity(self, stage: Stage) -> Identity | None:
        """None if the engine or a program is not installed, so there is nothing to compare."""
        engine = self._engine_identity if stage.uses_engine else Identity()
        if engine is None:
            return None
        variables, programs = dict(engine.variables), {}
        for program in stage.programs():
            variables |= self._variables(program.inherits, skip=tuple(program.env))
            if program.on_path:
                folders = os.get_exec_path(program.env if "PATH" in program.env else None)
                path = _search_path(self._root, *folders)
                if (found := shutil.which(program.on_path, path=path)) is None:
                    return None
                programs[program.on_path] = self._digest(Path(found))
        for name, paths in stage.libraries().items():
            programs[name] = digest_json(sorted(hash_files(paths, self._cache).values()))
        hardware = None
        if stage.timed:
            from quantledger.ledger.environment import describe_hardware

            hardware = describe_hardware()
        return Identity(
            engine=engine.engine, variables=variables, programs=programs, hardware=hardware
        )

    def _variables(self, prefixes: tuple[str, ...], skip: tuple[str, ...]) -> dict[str, str]:
        """One that names a file stands for that file's bytes."""
        variables = {}
        for name, value in os.environ.items() if prefixes else ():
            if name.startswith(prefixes) and not name.startswith(skip) and not is_secret_name(name):
                is_file = os.path.isfile(path := self._root / value)  # noqa: PTH113
                shown = (
                    f"sha256:{self._digest(path)}" if is_file else Redactor(self._root).text(value)
                )
                variables[name] = shown
        return variables

    def _digest(self, path: Path) -> str:
        return hash_files([path], self._cache)[path]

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
        variables = self._variables(_ENGINE_PREFIXES, skip=_NOT_THE_ENGINES)
        devices = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" in name}
        # Asking the engine takes a child process and most of a second, so ask once per build.
        memo = digest_json([self.engine_libraries, variables, devices, platform.node()])
        build = self._cache.memo(memo)
        if build is None:
            self._cache.keep_memo(memo, build := ask_engine())
        return Identity(engine=EngineBuild.model_validate_json(build), variables=variables)


@cache
def _search_path(root: Path, *folders: str) -> str:
    """Programs run in the project folder, so relative entries of PATH start from there."""
    return os.pathsep.join(str(root / folder) for folder in folders)


def ask_engine() -> str:
    """The JSON of its `EngineBuild`, from a child process, since loading it can crash."""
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
