"""Each stage gives the same result from llama-gguf-split's shards as from the whole file."""

import pytest

from tests.model_files import split
from tests.tiny_models import sample_text, write_tiny_model


def test_shards_and_the_whole_file_give_the_same_bytes_and_figures(project):
    model = write_tiny_model(project / "f16.gguf")
    project.write("calibration.txt", sample_text(1, 300))
    project.write("heldout.txt", sample_text(2, 100))
    reference = split(model, project / "f16", 8, "--no-tensor-first-split")

    def same(one, other):
        return (project / one).read_bytes() == (project / other).read_bytes()

    project("quantize", model, "--type", "Q4_0", "-o", "q4.gguf")
    project("quantize", reference, "--type", "Q4_0", "-o", "joined.gguf")
    assert same("joined.gguf", "q4.gguf")
    quant = split(project / "q4.gguf", project / "q4")

    project("transplant", quant, "--from", "q4.gguf", "--tensors", "ffn", "-o", "mixed.gguf")
    assert same("mixed.gguf", "q4.gguf")

    healing = ["--calibration", "calibration.txt", "--ctx", 64, "--tokens", 512]
    project("heal", "q4.gguf", "--reference", model, *healing, "-o", "healed.gguf")
    project("heal", quant, "--reference", reference, *healing, "-o", "healed-shards.gguf")
    assert same("healed-shards.gguf", "healed.gguf")
    assert not same("healed.gguf", "q4.gguf")

    measuring = ["--reference", reference, "--text", "heldout.txt", "--ctx", 64, "--json"]
    whole, shards = project("kld", "q4.gguf", quant, *measuring).json["candidates"]
    assert shards["mean_kld"] == pytest.approx(whole["mean_kld"], rel=1e-9)
    assert whole["mean_kld"] > 0
