"""A whole audit of a tiny model. `python -m tests.tiny_audit FOLDER` writes it."""

import sys

from tests.cli_runner import Project
from tests.tiny_models import sample_text, write_tiny_model

PLAN = """
release = ["healed"]

[inputs]
reference = "reference.gguf"
calibration = "calibration.txt"
heldout = "heldout"

[stages.q4]
kind = "quantize"
model = "reference"
type = "Q4_0"
calibration = "calibration"
ctx = 128

[stages.healed]
kind = "heal"
model = "q4"
reference = "reference"
calibration = "calibration"
ctx = 128
tokens = 4096

[stages.quality]
kind = "kld"
reference = "reference"
candidates = ["q4", "healed"]
text = "heldout"
ctx = 128

[gates.healing-helps]
kind = "improves"
metric = "quality.mean_kld"
candidate = "healed"
baseline = "q4"
"""


def write_tiny_audit(folder):
    project = Project(folder)
    write_tiny_model(project / "reference.gguf")
    project.write("calibration.txt", sample_text(1, 1200))
    project.write("heldout/first.txt", sample_text(2, 400))
    project.write("heldout/second.txt", sample_text(3, 400))
    project.plan(PLAN)
    return project


if __name__ == "__main__":
    write_tiny_audit(sys.argv[1])
