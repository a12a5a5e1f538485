import pytest

from quantledger.errors import BadInput, Refused
from quantledger.formats.gguf_metadata import encode_value
from quantledger.gates.equivalence import labels
from quantledger.pipeline import audits
from quantledger.pipeline.loading import load_plan
from quantledger.pipeline.workspace import Workspace
from quantledger.stages.equivalent import Equivalent
from tests.gguf_files import write_gguf
from tests.model_files import relabel, split
from tests.stage_runner import run_step
from tests.tiny_models import write_tiny_model

TENSOR = ("t", (4, 2), 24, b"12345678")
METADATA = {"general.architecture": "x", "x.rope.freq_base": 1.0, "tokenizer.ggml.pre": "a"}
PLAN = """
[inputs]
whole = {{ path = "m.gguf", side = {side} }}
upload = "{upload}"

[stages.same]
kind = "equivalent"
model = "upload"
measured = "whole"
"""


def compare(folder, tensors=(TENSOR,), metadata=None, **config):
    def write(name, tensors, values):
        return write_gguf(folder / name, tensors, {k: encode_value(v) for k, v in values.items()})

    old, new = write("old", [TENSOR], METADATA), write("new", tensors, METADATA | (metadata or {}))
    return run_step(Equivalent(model="new", measured="old", **config), "unused", old=old, new=new)


def test_figures_carry_over_to_a_split_and_relabelled_file_while_it_is_unchanged(project):
    model = write_tiny_model(project / "m.gguf")
    edited = relabel(model, project / "e.gguf", "--chat-template", "new", "--general-name", "N")
    first = split(edited, project / "upload")
    project.plan(PLAN.format(upload=first.name, side=[]))

    def audit():
        with Workspace.open(None, project.root) as workspace:
            return audits.gate(load_plan(project / "audit.toml"), workspace).audit

    assert list(labels(audit())) == []
    project("run")
    differing = project.records()[0]["metrics"]["differing_keys"]
    assert sorted(differing) == ["general.name", "tokenizer.chat_template"]
    assert audit().protocol.release == ["upload"]
    (label,) = labels(audit())
    assert label.subject == "upload"
    assert 'the figures of "whole" hold for it' in label.text

    last = max(project.root.glob("upload-0*"))
    last.write_bytes(last.read_bytes()[:-1] + b"\1")
    assert list(labels(audit())) == []
    assert "These tensors differ" in project("run", status=1).text
    assert list(labels(audit())) == []


def test_shards_that_the_record_would_not_name_are_refused(project):
    first = split(write_tiny_model(project / "m.gguf"), project / "upload")
    project.plan(PLAN.format(upload=first.name, side=[]))
    project.edit("audit.toml", f'"{first.name}"', f'{{ path = "{first.name}", shards = false }}')
    assert "would be read without being hashed" in project("run", status=2).text


def test_a_side_file_is_part_of_the_model(project):
    (project / "copy.gguf").write_bytes(write_gguf(project / "m.gguf", [TENSOR]).read_bytes())
    project.write("m.gguf.experts", "weights")
    project.plan(PLAN.format(upload="copy.gguf", side=[".experts"]))
    assert "These side files differ: .experts" in project("run", status=1).text


@pytest.mark.parametrize(
    "tensors",
    [[], [TENSOR, ("u", *TENSOR[1:])], [("t", (2, 4), *TENSOR[2:])], [(*TENSOR[:3], b"12345679")]],
)
def test_other_tensors_are_refused(tmp_path, tensors):
    with pytest.raises(Refused, match="These tensors differ"):
        compare(tmp_path, tensors)


@pytest.mark.parametrize("key", [*METADATA, "x.new", "xielu.beta"])
def test_a_key_that_can_change_logits_is_refused(tmp_path, key):
    with pytest.raises(Refused, match=f"These metadata keys differ: {key}"):
        compare(tmp_path, metadata={key: "other"})


def test_only_keys_of_ones_own_can_be_ignored(tmp_path):
    found = compare(tmp_path, metadata={"lab.note": "a"}, ignore_keys="lab.note")
    assert found.differing_keys == ["lab.note"]
    for key in METADATA:
        with pytest.raises(BadInput, match=f"cannot hold {key}"):
            compare(tmp_path, metadata={key: "other"}, ignore_keys=key)
