"""Reads and alters receipts for the tests of reports."""

from quantledger.pipeline.verify import sound_receipt
from quantledger.schemas.receipt import Receipt
from tests import forgery

RECEIPT = "out/audit.receipt.json"


def metrics(project, stage, receipt=RECEIPT):
    records = forgery.statement(project / receipt)["predicate"]["records"]
    return next(record["metrics"] for record in records if record["stage"] == stage)


def opened(project):
    return sound_receipt(project / RECEIPT)


def altered(project, change):
    """The receipt after a change to its predicate. It can be rendered, but would not verify."""
    content = forgery.statement(project / RECEIPT)
    change(content["predicate"])
    return Receipt.model_validate(content)


def record(predicate, stage):
    return next(each for each in predicate["records"] if each["stage"] == stage)
