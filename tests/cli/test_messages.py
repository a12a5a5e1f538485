import pytest

from tests.tiny_models import write_tiny_model

QUANTIZE = ["quantize", "m.gguf", "--type", "Q4_0", "-o", "q.gguf", "--set"]


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("llama_quantize=./it's absent", "it's absent"),
        ("output_type=4bit", "4bit"),
        ("pure", 'KEY=VALUE, not "pure"'),
        ("tensor_types=[unclosed", "--set is not valid TOML"),
    ],
)
def test_a_setting_is_a_plain_string_unless_it_looks_like_toml(project, setting, told):
    write_tiny_model(project / "m.gguf")
    assert told.lower() in project(*QUANTIZE, setting, status=2).err.lower()


def test_advice_names_the_plan_that_was_given(project):
    project.two_stages()
    (project / "audit.toml").rename(project / "my plan.toml")
    for command in ("status", "gate"):
        assert "`quantledger run 'my plan.toml'`" in project(command, "my plan.toml", status=1).out
