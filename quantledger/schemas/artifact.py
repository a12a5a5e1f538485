"""Files, named by the sha256 of their raw bytes."""

from enum import StrEnum
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator

from quantledger.schemas.base import Many, Model, Sha256


def _stays_inside(path: str) -> str:
    if not path or "\0" in path or path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"the path {path!r} could lead outside its folder")
    return path


RelativePath = Annotated[str, AfterValidator(_stays_inside)]
Layout = Literal["file", "folder", "group"]


class Relation(StrEnum):
    """What an input is to the stage that reads it. Gates follow these links."""

    WEIGHTS = "weights"  # the output descends from it, and inherits its calibration
    CALIBRATION = "calibration"  # text that the output was fitted to
    CANDIDATE = "candidate"  # the model that the figures are about
    REFERENCE = "reference"  # the model, or its stored logits, that it is measured against
    WINDOWS = "windows"  # the tokens that are scored
    SUBJECT = "subject"  # named by its digest alone; the file is never opened
    DATA = "data"  # anything else


class Member(Model):
    name: RelativePath
    sha256: Sha256
    size: int


class Artifact(Model):
    """One file, a folder, or a group: a split GGUF, or a model with the side files beside it.

    For a folder or a group, `sha256` is the digest of the members' names and digests.
    """

    path: RelativePath
    """From the project folder; `_outside/` and its name for anything that lies elsewhere."""
    sha256: Sha256
    size: int
    layout: Layout = "file"
    members: Many[Member] = []
    source: str | None = None
    """Its hub address, if it was downloaded, or was deleted here after it was published."""
    revision: str | None = None
    """The commit that the address led to."""

    def files(self, at: str | None = None) -> list[Member]:
        """Each file under its full path, if the artifact lay `at` another path."""
        path = PurePosixPath(at or self.path)
        if self.layout == "file":
            return [Member.model_construct(name=str(path), sha256=self.sha256, size=self.size)]
        folder = path if self.layout == "folder" else path.parent
        return [file.model_copy(update={"name": str(folder / file.name)}) for file in self.members]
