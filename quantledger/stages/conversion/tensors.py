"""Which GGUF tensors a config calls for, and where in the checkpoint each one's values lie."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import F32, tensor_size
from quantledger.formats.gguf_header import TensorInfo
from quantledger.formats.hub_folder import HubFolder, Unsupported
from quantledger.stages.conversion.config import GraniteMoe, Llama, Llama3Rope


@dataclass(frozen=True)
class Taken:
    """Runs of `length` values of a checkpoint tensor, one after the other."""

    tensor: TensorInfo
    starts: range
    length: int
    rotary_rows: int = 0
    """If set, each run is one attention head of this many rows. transformers rotates row i with
    row i + rows/2, and ggml rotates neighbours, so the two halves are interleaved."""


@dataclass(frozen=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    type_id: int
    values: Taken | NDArray[np.float32]

    @property
    def size(self) -> int:
        return tensor_size(self.type_id, self.shape)


class _Planner:
    """Shapes are in ggml's order: a matrix is (inputs, outputs)."""

    def __init__(self, folder: HubFolder, matrix_type: int) -> None:
        self.folder = folder
        self.matrix_type = matrix_type
        self.unused = folder.tensors()
        self.planned: list[Planned] = []

    def take(self, source: str, shape: tuple[int, ...]) -> TensorInfo:
        if source not in self.unused:
            raise BadInput(f"{self.folder.path} lacks {source!r}, which its config.json calls for")
        tensor = self.unused.pop(source)
        if tensor.shape != shape:
            raise BadInput(
                f"{tensor.path}: {source!r} has the shape {list(tensor.shape[::-1])}, "
                f"where config.json calls for {list(shape[::-1])}"
            )
        return tensor

    def copy(
        self, name: str, source: str, *shape: int, rotary_rows: int = 0, exact: bool = False
    ) -> None:
        count = math.prod(shape)
        length = count // shape[-1] * rotary_rows or count
        values = Taken(self.take(source, shape), range(0, count, length), length, rotary_rows)
        type_id = F32 if exact or len(shape) == 1 else self.matrix_type
        self.planned.append(Planned(name, shape, type_id, values))

    def linear(
        self, name: str, source: str, inputs: int, outputs: int, bias: bool, rotary_rows: int = 0
    ) -> None:
        self.copy(f"{name}.weight", f"{source}.weight", inputs, outputs, rotary_rows=rotary_rows)
        if bias:
            self.copy(f"{name}.bias", f"{source}.bias", outputs, rotary_rows=rotary_rows)

    def attention(self, config: Llama, block: str, source: str) -> None:
        width, head, bias = config.hidden_size, config.head_size, config.attention_bias
        queries, keys = head * config.num_attention_heads, head * config.key_value_heads
        self.linear(f"{block}.attn_q", f"{source}.q_proj", width, queries, bias, head)
        self.linear(f"{block}.attn_k", f"{source}.k_proj", width, keys, bias, head)
        self.linear(f"{block}.attn_v", f"{source}.v_proj", width, keys, bias)
        self.linear(f"{block}.attn_output", f"{source}.o_proj", queries, width, bias)
        # Older checkpoints store these frequencies, which follow from the config.
        self.unused.pop(f"{source}.rotary_emb.inv_freq", None)

    def feed_forward(self, config: Llama, block: str, source: str) -> None:
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.linear(f"{block}.ffn_gate", f"{source}.gate_proj", width, inner, bias)
        self.linear(f"{block}.ffn_up", f"{source}.up_proj", width, inner, bias)
        self.linear(f"{block}.ffn_down", f"{source}.down_proj", inner, width, bias)

    def experts(self, config: GraniteMoe, block: str, source: str) -> None:
        width, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        router = f"{source}.router.layer.weight"
        self.copy(f"{block}.ffn_gate_inp.weight", router, width, count, exact=True)
        # Each expert's gate and up matrices are stored as one, gate first.
        fused = self.take(f"{source}.input_linear.weight", (width, 2 * inner, count))
        length = width * inner
        for role, first in (("gate", 0), ("up", length)):
            values = Taken(fused, range(first, 2 * length * count, 2 * length), length)
            name = f"{block}.ffn_{role}_exps.weight"
            self.planned.append(Planned(name, (width, inner, count), self.matrix_type, values))
        down = f"{source}.output_linear.weight"
        self.copy(f"{block}.ffn_down_exps.weight", down, inner, width, count)


def plan_tensors(folder: HubFolder, config: Llama, matrix_type: int) -> list[Planned]:
    """Every tensor of the checkpoint is used, and has the shape that the config implies."""
    planner = _Planner(folder, matrix_type)
    width = config.hidden_size
    planner.copy("token_embd.weight", "model.embed_tokens.weight", width, config.vocab_size)
    for layer in range(config.num_hidden_layers):
        block, source = f"blk.{layer}", f"model.layers.{layer}"
        planner.copy(f"{block}.attn_norm.weight", f"{source}.input_layernorm.weight", width)
        planner.attention(config, block, f"{source}.self_attn")
        planner.copy(f"{block}.ffn_norm.weight", f"{source}.post_attention_layernorm.weight", width)
        if isinstance(config, GraniteMoe):
            planner.experts(config, block, f"{source}.block_sparse_moe")
        else:
            planner.feed_forward(config, block, f"{source}.mlp")
    planner.copy("output_norm.weight", "model.norm.weight", width)
    if "lm_head.weight" in planner.unused or not config.tie_word_embeddings:
        planner.copy("output.weight", "lm_head.weight", width, config.vocab_size)
    if planner.unused:
        raise Unsupported(
            f"{folder.path} holds {min(planner.unused)!r}, which its config.json does not call for"
        )
    if isinstance(config.rope_parameters, Llama3Rope):
        divisors = _frequency_divisors(config.rope_parameters, config.head_size)
        planner.planned.append(Planned("rope_freqs.weight", divisors.shape, F32, divisors))
    return planner.planned


def _frequency_divisors(rope: Llama3Rope, head_size: int) -> NDArray[np.float32]:
    """Llama 3 slows each rotation by `factor` if it makes under `low_freq_factor` turns in the
    original context, leaves it if it makes over `high_freq_factor`, and blends in between."""
    frequencies = rope.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.original_max_position_embeddings / math.tau
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / kept, np.float32)
