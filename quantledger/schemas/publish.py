"""Writes the published JSON Schemas: `python -m quantledger.schemas.publish FOLDER`."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

from quantledger.schemas.lock import Lock
from quantledger.schemas.metrics import KldMetrics
from quantledger.schemas.plan import PlanFile
from quantledger.schemas.receipt import Envelope, Receipt
from quantledger.schemas.record import Record
from quantledger.schemas.speed import SweepMetrics

PUBLISHED: dict[str, type[BaseModel]] = {
    "envelope": Envelope,
    "receipt": Receipt,
    "record": Record,
    "plan": PlanFile,
    "lock": Lock,
    "kld-metrics": KldMetrics,
    "sweep-metrics": SweepMetrics,
}


def schema_files() -> dict[str, str]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.schema.json": json.dumps(dialect | model.model_json_schema(), indent=1) + "\n"
        for name, model in PUBLISHED.items()
    }


if __name__ == "__main__":
    for name, text in schema_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
