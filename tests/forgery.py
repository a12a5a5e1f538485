"""Edits receipts as a careless hand would, or as a forger who recomputes every digest."""

import base64
import json

from quantledger.formats.strict_json import digest_json
from quantledger.ledger.keys import hash_of


def statement(path):
    return json.loads(base64.b64decode(json.loads(path.read_text())["payload"]))


def rewrite(path, change, *, reseal=True):
    envelope, content = json.loads(path.read_text()), statement(path)
    change(content)
    if reseal:
        del content["predicate"]["digest"]
        content["predicate"]["digest"] = digest_json(content)
    envelope["payload"] = base64.b64encode(json.dumps(content).encode()).decode()
    path.write_text(json.dumps(envelope))


def rehash(predicate):
    """Make the records, their chain and the citations of them agree again."""
    renamed = {}
    for record in predicate["records"]:
        record["previous"] = renamed.get(record["previous"], record["previous"])
        renamed[record["hash"]] = hash_of(record)
        record["hash"] = renamed[record["hash"]]
    predicate["evidence"] = {name: renamed[old] for name, old in predicate["evidence"].items()}
    predicate["head"]["hash"] = renamed.get(predicate["head"]["hash"], predicate["head"]["hash"])
