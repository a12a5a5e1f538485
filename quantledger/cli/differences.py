"""Gathers and prints what `diff` finds."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantledger.cli import terminal
from quantledger.cli.inspection import tensor_document, tensor_layout
from quantledger.formats.gguf_diff import TensorPair, diff_tensors, differing_keys
from quantledger.formats.gguf_header import joined, read_shards
from quantledger.formats.gguf_metadata import value_type_name
from quantledger.formats.gguf_summary import brief
from quantledger.formats.spans import thread_pool
from quantledger.reports.text import Table, figure

if TYPE_CHECKING:
    from quantledger.formats.gguf_values import NumericError


class Differences:
    def __init__(self, a: Path, b: Path, *, numeric: bool) -> None:
        self.models = old, new = joined(read_shards(a)), joined(read_shards(b))
        threads = os.cpu_count() or 1
        self.keys = differing_keys(old, new)
        self.tensors = diff_tensors(old.tensors, new.tensors, threads)
        self.same = not (self.keys or self.tensors.differing)
        self.errors: dict[str, NumericError | None] = {}
        if numeric:
            from quantledger.formats.gguf_values import numeric_error

            changed = self.tensors.changed
            with thread_pool(threads) as pool:
                errors = pool.map(lambda pair: numeric_error(pair.old, pair.new), changed)
                self.errors = {p.new.name: e for p, e in zip(changed, errors, strict=True)}

    def document(self) -> dict[str, Any]:
        tensors = self.tensors
        return {
            "same": self.same,
            "metadata": [
                {"key": key} | dict(zip("ab", self._values(key), strict=True)) for key in self.keys
            ],
            "added": list(map(tensor_document, tensors.added)),
            "removed": list(map(tensor_document, tensors.removed)),
            "changed": list(map(self._changed_document, tensors.changed)),
            "identical": [
                tensor_document(pair.new) | {"sha256": pair.new_sha256}
                for pair in tensors.identical
            ],
        }

    def _changed_document(self, pair: TensorPair) -> dict[str, Any]:
        error = self.errors.get(pair.new.name)
        return {
            "name": pair.new.name,
            "differences": pair.differences,
            "a": tensor_document(pair.old) | {"sha256": pair.old_sha256},
            "b": tensor_document(pair.new) | {"sha256": pair.new_sha256},
            "error": error and error._asdict(),
        }

    def _values(self, key: str) -> list[str | None]:
        """With their types, if those are what differs."""
        sides = [model.metadata for model in self.models]
        values = [brief(metadata, key) for metadata in sides]
        if values[0] != values[1]:
            return values
        return [f"{values[0]} ({value_type_name(metadata.encoded[key])})" for metadata in sides]

    def show(self) -> None:
        names, tensors = [str(model.path) for model in self.models], self.tensors
        keys = [[key, *(value or "-" for value in self._values(key))] for key in self.keys]
        terminal.table(Table(["Key", *names], keys))
        rows = [
            [
                pair.new.name,
                f"{tensor_layout(pair.old)} {pair.old_sha256[:8]}",
                f"{tensor_layout(pair.new)} {pair.new_sha256[:8]}",
            ]
            for pair in tensors.changed
        ]
        rows += [[tensor.name, "-", tensor_layout(tensor)] for tensor in tensors.added]
        rows += [[tensor.name, tensor_layout(tensor), "-"] for tensor in tensors.removed]
        header = ["Tensor", *names]
        if self.errors:
            header += ["RMS error", "Relative", "Largest"]
            for row in rows:
                error = self.errors.get(row[0]) or (None, None, None)
                row += [figure(value, form=".3g") for value in error]
        terminal.table(Table(header, rows))
        terminal.mark(
            "passed" if self.same else "failed",
            f"Tensors: {len(tensors.changed)} changed, {len(tensors.added)} added,"
            f" {len(tensors.removed)} removed, {len(tensors.identical)} identical."
            f" Metadata keys that differ: {len(self.keys)}.",
        )
