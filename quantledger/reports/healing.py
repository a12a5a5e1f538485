"""What healing gained, by layer and by tensor."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from quantledger.gates.audit import Audit
from quantledger.reports.results import fresh_metrics
from quantledger.reports.text import Table
from quantledger.schemas import kinds
from quantledger.stages.healing.metrics import HealMetrics, SolvedTensor

_IN_LAYER = re.compile(r"blk\.([0-9]{1,4})\.(.+)", re.DOTALL)


def runs(audit: Audit) -> Iterator[tuple[str, HealMetrics]]:
    return fresh_metrics(audit, kinds.HEAL_TENSORS, HealMetrics)


def gain(tensor: SolvedTensor) -> float:
    """The share of its error that went. A new tensor that was dropped gained nothing."""
    kept = tensor.replaced and tensor.error_before > 0
    return 1 - tensor.error_after / tensor.error_before if kept else 0.0


def place(tensor: SolvedTensor) -> tuple[int | None, str]:
    """Its layer, if it is in one, and its role."""
    name = tensor.name.removesuffix(".weight")
    found = _IN_LAYER.fullmatch(name)
    return (int(found[1]), found[2]) if found else (None, name)


def roles_table(found: HealMetrics) -> Table:
    roles = defaultdict(list)
    for tensor in found.tensors:
        roles[place(tensor)[1]].append(tensor)
    rows = []
    for role, tensors in roles.items():
        gains = [gain(tensor) for tensor in tensors]
        replaced = f"{sum(tensor.replaced for tensor in tensors)} of {len(tensors)}"
        rows.append([role, replaced, *(f"{pick(gains):.0%}" for pick in (median, min, max))])
    return Table(["Tensor", "Replaced", "Median gain", "Least", "Most"], rows)


def scope(found: HealMetrics) -> str:
    total = len(found.tensors) + len(found.untouched)
    return (
        f"{found.replaced} of {total} weight tensors were replaced, using"
        f" {found.calibration_tokens:,} calibration tokens. Gain is the share of a tensor's squared"
        " output error that healing removed, on that same text and so not on held-out text."
        + (" The reference was itself quantized." if found.reference_quantized else "")
    )
