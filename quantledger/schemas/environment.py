"""Where a stage ran."""

from quantledger.schemas.base import Model, Sha256
from quantledger.schemas.engine import EngineBuild


class Identity(Model):
    """The parts of the environment that can change a result, and so enter the key."""

    engine: EngineBuild | None = None
    variables: dict[str, str] = {}
    programs: dict[str, Sha256] = {}
    """Executables found through PATH."""
    hardware: str | None = None
    """For a measurement of speed."""


class Git(Model):
    commit: str
    dirty: bool


class Environment(Model):
    identity: Identity
    os: str
    cpu: str
    cores: int
    memory: int
    threads: int
    python: str
    packages: dict[str, str]
    engine_libraries: dict[str, Sha256]
    """No part of the key, because each compile yields other bytes."""
    variables: dict[str, str]
    """Those that steer thread pools and devices."""
    git: Git | None
