"""Builds audits and receipts in memory, with real keys and hashes, so that a test takes no run."""

import hashlib

from pydantic import TypeAdapter

from quantledger.gates.audit import Audit
from quantledger.gates.judge import judge
from quantledger.ledger.keys import digest_of_members, hash_of, key_of, recipe_of
from quantledger.pipeline.envelopes import seal
from quantledger.pipeline.receipts import audit_statement
from quantledger.schemas.artifact import Artifact, Member, Relation
from quantledger.schemas.environment import Environment, Identity
from quantledger.schemas.gates import Gate
from quantledger.schemas.protocol import Link, Protocol, Provenance, Step
from quantledger.schemas.record import NO_PREVIOUS, Entry, Head, Input, Record

STARTED = "2026-02-01T00:00:00.000+00:00"
GATE = TypeAdapter(Gate)


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def environment(identity):
    return Environment(
        identity=Identity(**identity),
        os="Linux",
        cpu="any",
        cores=1,
        memory=1,
        threads=1,
        python="3",
        packages={},
        engine_libraries={},
        variables={},
        git=None,
    )


class Simulator:
    """Whatever is added is fresh. A test then changes one thing, and reads a verdict."""

    def __init__(self):
        self.artifacts, self.steps, self.entries = {}, {}, {}
        self.declared, self.gates, self.settings, self.scorings = {}, {}, {}, {}
        self.release = []
        self.lock = self.arm = self.head = None

    def file(self, name, content=None, *, path=None, **fields):
        """Write a file, or write over it. It holds its own name unless told otherwise."""
        content = content or name
        self.artifacts[name] = Artifact(
            path=path or name, sha256=sha256(content), size=len(content), **fields
        )

    def folder(self, name, contents, *, path=None, layout="folder"):
        members = [Member(name=n, sha256=sha256(c), size=len(c)) for n, c in contents.items()]
        self.artifacts[name] = Artifact(
            path=path or name,
            sha256=digest_of_members(members),
            size=sum(member.size for member in members),
            layout=layout,
            members=members,
        )

    def model(self, name, **provenance):
        """One that was made elsewhere."""
        self.file(name, path=f"{name}.gguf")
        self.declared[name] = Provenance(**provenance)

    def run(self, name, kind="command", *, config=None, private=False, **reads_and_record):
        """Add a step with one output of its own name, and its record.

        A keyword that is a relation, such as `weights="base"`, is what it reads. Any other is a
        field of the record. An input that does not exist yet is written.
        """
        reads = {k: v for k, v in reads_and_record.items() if k in list(Relation)}
        inputs = reads_and_record.pop("inputs", {})
        for relation, sources in reads.items():
            for index, source in enumerate([sources] if isinstance(sources, str) else sources):
                inputs[f"{relation}[{index}]"] = Link(source=source, relation=relation)
        for source in {name, *(link.source for link in inputs.values())} - self.artifacts.keys():
            self.file(source)
        self.steps[name] = Step(
            name=name,
            kind=kind,
            version=1,
            config=config or {},
            chosen=config or {},
            names={},
            inputs=inputs,
            outputs={"output": name},
            private=private,
        )
        self.record(name, **{k: v for k, v in reads_and_record.items() if k not in reads})

    def record(self, name, *, identity=None, origin=None, **fields):
        """Run a step on today's files."""
        step = self.steps[name]
        inputs = {
            role: Input(
                **dict(self.artifacts[link.source]), name=link.source, relation=link.relation
            )
            for role, link in step.inputs.items()
        }
        ran = environment(identity or {})
        last = self.head if self.head and not origin else Head(number=0, hash=NO_PREVIOUS)
        stored = Record(
            id=name,
            stage=name,
            kind=step.kind,
            version=step.version,
            config=step.config,
            chosen=step.chosen,
            inputs=inputs,
            outputs={role: self.artifacts[output] for role, output in step.outputs.items()},
            key=key_of(recipe_of(step, inputs), ran.identity),
            environment=ran,
            number=last.number + 1,
            previous=last.hash,
            hash=NO_PREVIOUS,
            **{"outcome": "succeeded", "started": STARTED} | fields,
        ).model_dump(mode="json")
        record = Record.model_validate(stored | {"hash": hash_of(stored)})
        self.entries[name] = Entry(record=record, origin=origin)
        if not origin:
            self.head = Head(number=record.number, hash=record.hash)

    def edit(self, name, **fields):
        """Change a step in the plan, and not its record."""
        self.steps[name] = self.steps[name].model_copy(update=fields)

    def overlap(self, name, calibration, *overlapping, windows="windows", n=16):
        self.run(
            name,
            "overlap",
            config={"n": n},
            windows=windows,
            inputs={"calibration": Link(source=calibration, relation="data")},
            metrics={
                "n": n,
                "windows": 20,
                "calibration_tokens": 99,
                "overlapping": [*overlapping],
            },
        )

    def measure(self, *models, domains=None, **summary):
        """The steps of a `kld` stage called "quality", against the model "base"."""
        if "windows" not in self.steps:
            self.run("windows", "windows", data="text", metrics=cut(domains or {"code": 20}))
        self.run("logits", "reference-logits", reference="base", windows="windows")
        for model in models:
            self.score(model)
        self.summarise(*models, **summary)

    def score(self, model, **changes):
        reads = {"candidate": model, "reference": "logits", "windows": "windows"}
        self.run(f"score/{model}", "score", **reads | changes)

    def summarise(self, *models, **summary):
        metrics = {"candidates": [candidate(model) for model in models], "pairs": []} | summary
        self.run("quality", "kld-summary", data=[f"score/{m}" for m in models], metrics=metrics)

    @property
    def protocol(self):
        return Protocol(
            steps=list(self.steps.values()),
            declared=self.declared,
            gates=self.gates,
            release=self.release,
            settings=self.settings,
            lock=self.lock,
            arm=self.arm,
        )

    @property
    def audit(self):
        return Audit(self.protocol, dict(self.artifacts), dict(self.entries), self.scorings)

    def verdict(self, name):
        (verdict,) = [each for each in judge(self.audit) if each.gate == name]
        return verdict

    def gate(self, kind, name="gate", **keys):
        """Declare a gate, and return its verdict."""
        self.gates[name] = GATE.validate_python({"kind": kind, **keys})
        return self.verdict(name)

    def receipt(self, path, key=None):
        payload = audit_statement(self.audit, judge(self.audit), self.head)
        path.write_bytes(seal(payload, key))
        return path


def failed(verdict):
    assert verdict.outcome == "failed", verdict.reasons
    return verdict.reasons


def passed(verdict):
    assert verdict.outcome == "passed", verdict.reasons
    return verdict.reasons


def labels(verdict):
    return [f"{label.subject}: {label.text}" for label in verdict.labels]


def findings(verification):
    return {check.name: [check.outcome, *check.details] for check in verification.checks}


def refusals(verification):
    return {check.name: check.details for check in verification.checks if check.outcome == "failed"}


def cut(domains, dropped=()):
    counts = {"windows": 20, "tokens": 200, "scored_tokens": 100}
    return counts | {"domains": domains, "dropped": list(dropped)}


def figures(low=0.1, high=0.3, **more):
    """`low` and `high` are the ends of the interval of mean_kld."""
    return {
        "windows": 20,
        "tokens": 100,
        "mean_kld": (low + high) / 2,
        "perplexity": 9.0,
        "reference_perplexity": 8.0,
        "top1_agreement": 0.9,
        "intervals": {"mean_kld": {"low": low, "high": high}},
    } | more


def candidate(name, **more):
    return {"name": name, "domains": {}, "per_window": []} | figures(**more)


def comparison(low, high, ratio=None):
    """The ends of the difference's interval, and those of the ratio's."""
    return {
        "difference": (low + high) / 2,
        "difference_interval": {"low": low, "high": high},
        "ratio": ratio and sum(ratio) / 2,
        "ratio_interval": ratio and {"low": ratio[0], "high": ratio[1]},
        "windows_won": 10,
        "windows": 20,
    }


def shared(window, *, scored, spans=()):
    """A window that overlaps calibration data, in its scored span or only in its context."""
    return {"window": window, "scored": int(scored), "context": 1, "spans": list(spans)}
