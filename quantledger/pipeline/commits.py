"""Shows that git's last commit holds a plan and its inputs."""

import hashlib
import os
import subprocess
from pathlib import Path

from quantledger.errors import Refused
from quantledger.ledger.hashing import hash_files
from quantledger.pipeline.locations import placed
from quantledger.pipeline.survey import Survey


def prove_commit(survey: Survey, plan_path: Path) -> tuple[str | None, list[str]]:
    """The plan, and each input that git tracks, must be in HEAD byte for byte."""
    top = _git(survey.plan.root, "rev-parse", "--show-toplevel")
    if top is None:
        return None, []
    root = Path(os.fsdecode(top).removesuffix("\n"))
    commit = (_git(root, "rev-parse", "--verify", "HEAD") or b"").decode().strip()
    listed = commit and _git(root, "ls-tree", "-rz", "--name-only", commit)
    tracked = {root / name for name in os.fsdecode(listed or b"").split("\0")}
    digests = hash_files([plan_path])
    for name, location in survey.plan.inputs.items():
        digests |= placed(survey.artifacts[name], location.path.resolve())
    committed = []
    for path, sha256 in digests.items():
        if path != plan_path and (path not in tracked or path.is_symlink()):
            continue
        shown = path.relative_to(root).as_posix()
        if path not in tracked or _committed_digest(root, f"{commit}:./{shown}") != sha256:
            raise Refused(
                f"The last commit does not hold these bytes of {shown}. Commit it, then freeze."
            )
        committed.append(shown)
    return commit, sorted(committed)


def _committed_digest(root: Path, name: str) -> str:
    argv = ["git", "-C", str(root), "cat-file", "blob", name]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as git:
        assert git.stdout is not None
        start = git.stdout.read(200)
        # For a large file, Git LFS commits its digest in place of its bytes.
        if start.startswith(b"version https://git-lfs.") and b"oid sha256:" in start:
            return start.partition(b"oid sha256:")[2][:64].decode(errors="replace")
        digest = hashlib.sha256(start)
        while chunk := git.stdout.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def _git(root: Path, *arguments: str) -> bytes | None:
    try:
        ended = subprocess.run(["git", "-C", str(root), *arguments], capture_output=True)
    except FileNotFoundError:
        return None
    return ended.stdout if ended.returncode == 0 else None
