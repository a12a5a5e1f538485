"""A tiny model with multi-head latent attention, whose products have a matrix for each head."""

import gguf
import numpy as np

from tests.tiny_models import CONTEXT, HEADS, MERGES, _add_vocabulary, _weight

WIDTH, RANK, HEAD, ROTARY = 64, 32, 32, 16


def write_latent_attention_model(path):
    writer = gguf.GGUFWriter(path, "deepseek2")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_leading_dense_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(RANK)
    writer.add_key_length(RANK + ROTARY)
    writer.add_value_length(RANK)
    writer.add_key_length_mla(HEAD + ROTARY)
    writer.add_value_length_mla(HEAD)
    writer.add_rope_dimension_count(ROTARY)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_expert_shared_count(1)
    block = {
        "attn_norm": (WIDTH,),
        "attn_q": (HEADS * (HEAD + ROTARY), WIDTH),
        "attn_kv_a_mqa": (RANK + ROTARY, WIDTH),
        "attn_kv_a_norm": (RANK,),
        "attn_k_b": (HEADS, RANK, HEAD),
        "attn_v_b": (HEADS, HEAD, RANK),
        "attn_output": (WIDTH, HEADS * HEAD),
        "ffn_norm": (WIDTH,),
    } | dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (WIDTH, WIDTH))
    shapes = {
        "token_embd": (_add_vocabulary(writer, MERGES, False), WIDTH),
        "output_norm": (WIDTH,),
    }
    rng = np.random.default_rng(0)
    for name, shape in (shapes | {f"blk.0.{part}": size for part, size in block.items()}).items():
        writer.add_tensor(f"{name}.weight", _weight(rng, name, shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
