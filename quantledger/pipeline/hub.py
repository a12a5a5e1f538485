"""Models on the Hugging Face hub: `hf://owner/repo`, with an optional `@revision` and `/path`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from glob import escape
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from quantledger.errors import BadInput
from quantledger.pipeline.locations import Location, companions
from quantledger.schemas.plan import FileTable

SCHEME = "hf://"
MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "tokenizer.model", "merges.txt")

_ANSWER_SECONDS = 20
_REVISION = r"(?:@(refs/pr/\d+|[^/@]+))?"
_ADDRESS = re.compile(rf"hf://(?:models/)?([\w.-]+/[\w.-]+){_REVISION}(?:/([^@]*))?{_REVISION}")
_OTHER_KINDS = ("hf://datasets/", "hf://spaces/", "hf://buckets/", "hf://kernels/")


class NotOnHub(BadInput):
    """The hub answered that it has no such thing."""


class HubUnreachable(BadInput):
    """The hub gave no answer."""


@dataclass(frozen=True)
class Address:
    text: str
    repo: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith(_OTHER_KINDS):
            raise BadInput(f"{text} is not in a model repository. Get it with `hf download`.")
        found = _ADDRESS.fullmatch(text)
        if found is None or ".." in text.split("/"):
            raise BadInput(f"{text} is not of the form hf://owner/repo[@revision][/file].")
        revision = found[2] or found[4]
        return cls(text, found[1], revision and unquote(revision), (found[3] or "").strip("/"))

    @property
    def is_pinned(self) -> bool:
        return re.fullmatch(r"[0-9a-f]{40}", self.revision or "") is not None


def model_address(typed: str) -> str:
    """A path that exists, or an address. `owner/repo` is short for `hf://owner/repo`."""
    if typed.startswith(SCHEME) or Path(typed).exists():
        return typed
    if typed.lower().endswith(".gguf") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", typed):
        raise BadInput(f"{typed} does not exist, and is not a hub id such as owner/repo.")
    return SCHEME + typed


@contextmanager
def _asking(address: Address) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise BadInput(
            f"{address.text} is gated: accept its terms, then `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NotOnHub(
            f"{address.text}: the hub has no such repository, or it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise NotOnHub(f"{address.text}: the repository has no such revision.") from None
    except (
        errors.HTTPError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        RuntimeError,  # a failed transfer of hf_xet's
        json.JSONDecodeError,  # a log-in page of the network's
    ) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise BadInput(
                f"The hub refuses {address.text}: {error.server_message or cause}\n"
                "  `hf auth whoami` shows whose token is in use."
            ) from None
        raise HubUnreachable(f"{address.text} could not be had from the hub: {cause}") from None


def current_revision(address: Address) -> str:
    """The client's other calls would wait on a silent hub for ever, so this one goes first."""
    from huggingface_hub import HfApi

    with _asking(address):
        found = HfApi().model_info(address.repo, revision=address.revision, timeout=_ANSWER_SECONDS)
    return str(found.sha)


def fetch(table: FileTable, revision: str | None) -> tuple[Location, str]:
    """Download what the hub's own cache lacks. Return where it lies, and its commit."""
    from huggingface_hub import errors, get_cached_repo_tree

    address = Address.parse(table.path)
    address = replace(address, revision=revision or address.revision)
    try:
        current_revision(address)
    except BadInput as refusal:
        if not (address.is_pinned or isinstance(refusal, HubUnreachable)):
            raise  # The cache may hold an older commit.
        try:
            location, commit = _snapshot(address, table, offline=True)
            if location.path.is_dir():  # with no list of files, a part would pass for the whole
                get_cached_repo_tree(address.repo, revision=commit)
        except (BadInput, errors.CachedRepoTreeNotFoundError):
            raise refusal from None
        return location, commit
    return _snapshot(address, table, offline=False)


def _snapshot(address: Address, table: FileTable, *, offline: bool) -> tuple[Location, str]:
    from huggingface_hub import snapshot_download

    path = PurePosixPath(address.path)
    others = companions(path.name, table.side, table.shards)
    group = [path, *(path.parent / name for name in others)]
    patterns = [*(escape(str(part)) for part in group), f"{escape(address.path)}/*"]
    with _asking(address):
        snapshot = snapshot_download(
            address.repo,
            revision=address.revision,
            allow_patterns=patterns if address.path else list(MODEL_FILES),
            local_files_only=offline,
        )
    folder = Path(str(snapshot))
    if not address.path:
        if not any(any(folder.rglob(pattern)) for pattern in MODEL_FILES):
            raise NotOnHub(
                f"{address.text} holds no checkpoint. Name a file in it: {address.text}/FILE.gguf"
            )
        return Location(folder, address.repo.partition("/")[2], only=MODEL_FILES), folder.name
    for part in group:
        if not (folder / part).exists():
            raise NotOnHub(f"{address.text}: the repository has no file {part}.")
    return Location(folder / path, path.name, tuple(table.side), table.shards), folder.name


def hub_digests(address: Address) -> dict[str, str | None]:
    """The hub's own sha256 of each file, by path.

    It keeps none for small files stored in git, and shows asterisks for those behind a gate.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    commit = current_revision(address)
    with _asking(address):
        tree = HfApi().list_repo_tree(address.repo, recursive=True, revision=commit)
        files = [entry for entry in tree if isinstance(entry, RepoFile)]
    return {file.path: (file.lfs.sha256.strip("*") or None) if file.lfs else None for file in files}
