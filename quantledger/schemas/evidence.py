"""What an `evidence` stage found, beside the numbers that it imported."""

from quantledger.schemas.base import Model

FINDINGS_KEY = "$evidence"

FIT_FOR_RELEASE = {
    "synthetic": False,
    "complete": True,
    "verified": True,
    "skipped": False,
    "overridden": False,
}


class Discrepancy(Model):
    count: int
    examples: list[str]


class Coverage(Model):
    expected: int
    missing: Discrepancy
    extra: Discrepancy
    repeated: Discrepancy


class Findings(Model):
    flags: dict[str, bool | None]
    """None where the file does not say."""
    coverage: Coverage | None
