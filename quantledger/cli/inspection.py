"""Gathers and prints what `inspect` finds."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantledger.cli import story, terminal
from quantledger.formats.ggml_types import type_name
from quantledger.formats.gguf_header import Header, TensorInfo, joined, read_shards
from quantledger.formats.gguf_summary import Share, Summary, brief, role, summarize
from quantledger.reports.text import Table, figure, size
from quantledger.schemas.gates import Check, all_accepted

if TYPE_CHECKING:
    from quantledger.pipeline.biography import Biography


class Inspection:
    def __init__(self, path: Path, *, tensors: bool, metadata: bool, check: bool) -> None:
        """If the check finds the headers damaged, that is all that is known."""
        self.path, self._tensors, self._metadata = path, tensors, metadata
        self.checks: list[Check] = []
        self.model: Header | None = None
        self._story: Biography | None = None
        if check:
            from quantledger.formats.gguf_soundness import check_soundness

            self.checks = check_soundness(path, os.cpu_count() or 1)
        if all_accepted(self.checks[:1]):
            shards = read_shards(path)
            self.model, self._summary = joined(shards), summarize(shards)

    def look_up_story(self, receipt: Path | None, workspace: Path | None) -> None:
        from quantledger.pipeline.biography import look_up

        self._story = look_up(self.path, receipt, workspace)

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {"path": self.path, "checks": self.checks}
        if self.model is None:
            return document
        document |= dict(self._summary) | {"story": self._story and story.document(self._story)}
        if self._tensors:
            document["tensor_list"] = list(map(tensor_document, self.model.tensors.values()))
        if self._metadata:
            document["metadata"] = _metadata(self.model)
        return document

    def show(self) -> None:
        if self.model is not None:
            _show_summary(self.path, self._summary)
            if self._metadata:
                rows = [[key, value] for key, value in _metadata(self.model).items()]
                terminal.table(Table(["Key", "Value"], rows))
            if self._tensors:
                rows = [
                    [tensor.name, tensor_layout(tensor), size(tensor.size), role(tensor)]
                    for tensor in self.model.tensors.values()
                ]
                terminal.table(Table(["Tensor", "Type and shape", "Size", "Role"], rows))
        if self._story:
            story.show(self._story)
        terminal.checks(self.checks)


def tensor_layout(tensor: TensorInfo) -> str:
    return f"{type_name(tensor.type_id)} {list(tensor.shape)}"


def tensor_document(tensor: TensorInfo) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "type": type_name(tensor.type_id),
        "shape": tensor.shape,
        "bytes": tensor.size,
        "file": tensor.path,
        "offset": tensor.offset,
    }


def _metadata(model: Header) -> dict[str, str]:
    return {key: brief(model.metadata, key) or "" for key in model.metadata}


def _show_summary(path: Path, summary: Summary) -> None:
    cut = f" in {summary.shards} shards" if summary.shards > 1 else ""
    if summary.shard:
        cut = f", only shard {summary.shard} of {summary.shards}"
    counts = {
        "layers": summary.layers,
        "experts": summary.experts,
        "tokens of context": summary.context_length,
    }
    sizes = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    facts = {
        "Size": f"{size(summary.size)}{cut}",
        "Architecture": summary.architecture and f"{summary.architecture}{sizes}",
        "Parameters": f"{summary.parameters:,} in {summary.tensors:,} tensors",
        "Bits per weight": figure(summary.bits_per_weight, form=".2f"),
        "Tokenizer": summary.tokenizer_sha256
        and f"{summary.vocabulary or 0:,} tokens, sha256:{summary.tokenizer_sha256}",
    }
    terminal.table(Table(["File", str(path)], [[k, fact] for k, fact in facts.items() if fact]))
    for title, shares in (("Type", summary.by_type), ("Role", summary.by_role)):
        rows = [[name, *_cells(share, summary)] for name, share in shares.items()]
        terminal.table(Table([title, "Tensors", "Parameters", "Size", "Share", "Bits"], rows))


def _cells(share: Share, whole: Share) -> list[str]:
    return [
        f"{share.tensors:,}",
        f"{share.parameters:,}",
        size(share.bytes),
        f"{share.bytes / (whole.bytes or 1):.1%}",
        figure(share.bits_per_weight, form=".2f"),
    ]
