"""config.json, and the GGUF metadata that stands for it.

Each key is either converted, or known to leave the logits alone, or refused.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field

from quantledger.errors import BadInput
from quantledger.formats.gguf_metadata import Value
from quantledger.formats.hub_folder import HubFolder, Unsupported
from quantledger.formats.vocabulary import MAX_VOCABULARY
from quantledger.schemas.explain import validated_file

Count = Annotated[int, Field(gt=0, lt=1 << 31)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]
MAX_LAYERS = 4096

_INERT = {
    "architectures", "attention_dropout", "dtype", "initializer_range", "is_llama_config",
    "model_type", "output_attentions", "output_hidden_states", "output_router_logits",
    "pretraining_tp", "return_dict", "router_aux_loss_coef", "torch_dtype",
    "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version",
    "use_cache",
    # These three are read with the vocabulary.
    "bos_token_id", "eos_token_id", "pad_token_id",
}  # fmt: skip
_ASSUMED = {"hidden_act": "silu", "partial_rotary_factor": 1, "rope_interleaved": False}
"""The engine's graph has these built in, so no other value can be converted."""


class Rope(BaseModel):
    rope_theta: Positive = 10_000.0

    def metadata(self) -> dict[str, Value]:
        return {"rope.freq_base": self.rope_theta}


class LinearRope(Rope):
    factor: Positive

    def metadata(self) -> dict[str, Value]:
        return super().metadata() | {
            "rope.scaling.type": "linear",
            "rope.scaling.factor": self.factor,
        }


class Llama3Rope(Rope):
    """Stored as a tensor of factors, not as metadata."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


class Llama(BaseModel):
    vocab_size: Annotated[Count, Field(le=MAX_VOCABULARY)]
    num_hidden_layers: Annotated[Count, Field(le=MAX_LAYERS)]
    max_position_embeddings: Count
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: Rope

    @property
    def architecture(self) -> str:
        return "llama"

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def metadata(self) -> dict[str, Value]:
        """Without the architecture's name in front of each key."""
        return {
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "vocab_size": self.vocab_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.key_value_heads,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "rope.dimension_count": self.head_size,
            **self.rope_parameters.metadata(),
        }


class GraniteMoe(Llama):
    num_local_experts: Count
    num_experts_per_tok: Count
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def architecture(self) -> str:
        return "granitemoe"

    def metadata(self) -> dict[str, Value]:
        metadata = super().metadata()
        if self.head_size * self.num_attention_heads == self.hidden_size:
            # The engine's default, which llama.cpp's converter leaves unsaid for this family.
            del metadata["attention.key_length"], metadata["attention.value_length"]
        return metadata | {
            "expert_count": self.num_local_experts,
            "expert_used_count": self.num_experts_per_tok,
            "attention.scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }


_CLASSES: dict[str, type[Llama]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Llama,
    "GraniteMoeForCausalLM": GraniteMoe,
}
_ROPES: dict[str, type[Rope]] = {"default": Rope, "linear": LinearRope, "llama3": Llama3Rope}


class _Outline(BaseModel):
    architectures: list[str] = Field(min_length=1)
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


def read_config(folder: HubFolder, ignored: Collection[str]) -> Llama:
    path = folder.file("config.json")
    keys = {
        key: value
        for key, value in folder.json("config.json").items()
        if value is not None and key not in ignored and not key.startswith("_")
    }
    outline = validated_file(_Outline, keys, path)
    model = _CLASSES.get(outline.architectures[0])
    if model is None:
        raise Unsupported(
            f"{path}: the architecture is {outline.architectures[0]!r}, and the built-in "
            f"converter knows {', '.join(_CLASSES)}"
        )

    # transformers 5 gathers in rope_parameters what earlier versions kept in two keys.
    rope = {"rope_theta": outline.rope_theta, **outline.rope_scaling, **outline.rope_parameters}
    rope = {key: value for key, value in rope.items() if value is not None}
    rope_type = str(rope.pop("rope_type", rope.pop("type", "default")))
    if rope_type not in _ROPES:
        raise Unsupported(
            f"{path}: the rope scaling is {rope_type!r}, and the built-in converter knows "
            f"{', '.join(_ROPES)}"
        )
    if unknown := _unconverted(rope, _ROPES[rope_type].model_fields):
        raise Unsupported(f"{path}: the built-in converter has no place for the rope's {unknown}")
    if unknown := _unconverted(keys, {*model.model_fields, *_Outline.model_fields, *_INERT}):
        raise Unsupported(
            f"{path}: the built-in converter has no place for {unknown}. If such a key leaves "
            "the logits alone, list it in `ignore_config`"
        )
    config = validated_file(
        model, keys | {"rope_parameters": validated_file(_ROPES[rope_type], rope, path)}, path
    )
    if config.head_size % 2:
        raise BadInput(f"{path}: heads of {config.head_size} values cannot be rotated in pairs")
    return config


def _unconverted(keys: Mapping[str, Any], known: Collection[str]) -> str:
    return ", ".join(
        f"{key} = {value!r:.40}"
        for key, value in keys.items()
        if key not in known and (key not in _ASSUMED or value != _ASSUMED[key])
    )
