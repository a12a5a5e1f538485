"""What each stage of a plan reads, and what the plan says of files that were made elsewhere."""

from collections.abc import Mapping
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import shard_names
from quantledger.pipeline.drafts import Draft
from quantledger.pipeline.plan_files import PlanFiles
from quantledger.schemas.artifact import Relation
from quantledger.schemas.protocol import UNKNOWN, Link, Provenance
from quantledger.stages.base import Stage
from quantledger.stages.command import Command


def stage_links(name: str, stage: Stage, files: PlanFiles) -> dict[str, Link]:
    """By role. Each must name one artifact, which is hashed whole."""
    links = stage.links()
    for role, link in links.items():
        where = f"stages.{name}.{role}"
        files.artifacts(link.source, where)
        table = files.tables.get(link.source)
        partial = table and not table.shards and shard_names(Path(table.path).name)[1:]
        if partial and link.relation not in (Relation.DATA, Relation.SUBJECT):
            raise BadInput(
                f'{where}: "{link.source}" has shards = false, so the other shards would be read'
                " without being hashed."
            )
    return links


def link_command(
    name: str, command: Command, calibrates_on: list[str], files: PlanFiles
) -> tuple[Command, dict[str, Link]]:
    """The command with its `inputs` spelt out, and all that it reads, its arguments included."""
    where = f"stages.{name}"
    calibration = files.named_or_paths(calibrates_on, f"{where}.calibration")
    for source in command.edits.values():
        files.artifacts(source, f"{where}.edits")
    read = {
        artifact
        for source in command.inputs
        for artifact in files.artifacts(source, f"{where}.inputs", several=True)
    }
    arguments = files.arguments(name, command)
    read |= set(calibration) - {*arguments.values(), UNKNOWN}
    # By path, so that neither their names nor their order in the plan is part of the key.
    inputs = sorted(read, key=lambda source: (files.tables[source].path, source))
    command = command.model_copy(update={"inputs": inputs})
    sources = {role: link.source for role, link in command.links().items()} | arguments
    return command, {
        files.redactor.text(role): Link(
            source=source,
            relation=Relation.CALIBRATION if source in calibration else Relation.WEIGHTS,
        )
        for role, source in sources.items()
    }


def declared_provenance(drafts: Mapping[str, Draft], files: PlanFiles) -> dict[str, Provenance]:
    """Every model that we do not make ourselves gets an entry, so that its silence shows."""
    used_as_model = {
        link.source
        for each in drafts.values()
        if not isinstance(each.stage, Command)
        for link in each.stage.links().values()
        if link.relation in (Relation.WEIGHTS, Relation.CANDIDATE)
    }
    declared = {}
    for name, table in list(files.tables.items()):
        maker = drafts[files.made_by[name]] if name in files.made_by else None
        calibration = table.calibration
        if maker is None:
            foreign = name in used_as_model or table.path.lower().endswith(".gguf")
        elif foreign := isinstance(maker.stage, Command):
            calibration = maker.calibration if calibration is None else calibration
        elif calibration is None:
            calibration = [] if table.derived_from else None
        if foreign or table.derived_from or calibration is not None:
            declared[name] = Provenance(
                derived_from=files.named_or_paths(table.derived_from, f"{name}.derived_from"),
                calibration=calibration
                and files.named_or_paths(calibration, f"{name}.calibration"),
            )
    return declared
