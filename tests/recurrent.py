"""A tiny Mamba, which keeps a state for each sequence and has no attention."""

import gguf
import numpy as np

from tests.tiny_models import CONTEXT, MERGES, _add_vocabulary, _weight

WIDTH, INNER, KERNEL, STATE, RANK = 64, 128, 4, 16, 32
STATE_VALUES = INNER * (KERNEL - 1 + STATE)


def write_recurrent_model(path):
    writer = gguf.GGUFWriter(path, "mamba")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(0)
    writer.add_block_count(1)
    writer.add_head_count(0)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_ssm_conv_kernel(KERNEL)
    writer.add_ssm_inner_size(INNER)
    writer.add_ssm_state_size(STATE)
    writer.add_ssm_time_step_rank(RANK)
    weights = {
        "token_embd": (_add_vocabulary(writer, MERGES, True), WIDTH),
        "output_norm": (WIDTH,),
        "blk.0.attn_norm": (WIDTH,),
        "blk.0.ssm_in": (2 * INNER, WIDTH),
        "blk.0.ssm_x": (RANK + 2 * STATE, INNER),
        "blk.0.ssm_dt": (INNER, RANK),
        "blk.0.ssm_out": (WIDTH, INNER),
    }
    floats = {
        "ssm_conv1d.weight": (INNER, KERNEL),
        "ssm_conv1d.bias": INNER,
        "ssm_dt.bias": INNER,
        "ssm_d": INNER,
    }
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        writer.add_tensor(f"{name}.weight", _weight(rng, name, shape))
    for name, shape in floats.items():
        writer.add_tensor(f"blk.0.{name}", rng.normal(0, 0.4, shape).astype(np.float32))
    writer.add_tensor("blk.0.ssm_a", -rng.lognormal(0, 0.3, (INNER, STATE)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
