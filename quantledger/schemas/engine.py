"""Which engine ran, and how it was set."""

from quantledger.schemas.base import Model


class EngineBuild(Model):
    """What the installed engine says about itself. The same for any compile of one recipe."""

    name: str
    version: str
    build_flags: str
    backend: str


class EngineSettings(Model):
    """The embedded engine's settings that can change logits. Part of a stage's config."""

    gpu_layers: int = -1
    """Layers to put on the GPU, where the engine has one; -1 is all of them."""
    flash_attention: bool = True
