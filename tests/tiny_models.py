"""Small random models that the real engine runs, and text to feed them."""

import itertools
import random
from pathlib import Path

import gguf
import numpy as np

ARCHITECTURES = ("llama", "qwen2", "gpt2", "phi3", "gemma2", "granitemoe", "qwen2moe")
"""qwen2 has biases; gpt2 and phi3 fused projections; gemma2 a sliding window, norms after each
block and soft caps; granitemoe scaled residuals and logits; qwen2moe a shared expert."""
MIXTURES = ("granitemoe", "qwen2moe")
HEADS, CONTEXT = 4, 1024
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MERGES = ("t h", "e r", "i n", "a n", "o n")


def sample_text(seed, words):
    """Sentences of made-up words. Two seeds share no long run."""
    rng = random.Random(seed)
    syllables = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"] + ["th", "er", "in"]
    return "".join(
        "".join(rng.choices(syllables, k=rng.randint(1, 3)))
        + rng.choices([" ", ", ", ". ", ".\n"], [20, 2, 2, 1])[0]
        for _ in range(words)
    )


def write_tiny_model(
    path,
    architecture="llama",
    seed=0,
    *,
    width=64,
    feed_forward=None,
    layers=2,
    tied=None,
    experts=4,
    merges=MERGES,
    add_bos=False,
    chat_template=CHAT_TEMPLATE,
):
    """Write an F16 GGUF. Token ids 0 to 255 are the bytes, then come SPECIAL and the merges.

    K-quants need `width=256`. Other `merges`, such as ("x y", ...), give another vocabulary.
    """
    tied = architecture in ("gpt2", "gemma2", "granitemoe") if tied is None else tied
    feed_forward = feed_forward or 2 * width
    writer = gguf.GGUFWriter(path, architecture)
    _add_settings(writer, architecture, width, feed_forward, layers, experts)
    size = _add_vocabulary(writer, merges, add_bos)
    if chat_template:
        writer.add_chat_template(chat_template)

    shapes = {"token_embd": (size, width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = (size, width)
    if architecture == "gpt2":
        shapes["position_embd"] = (CONTEXT, width)
    block = _block_shapes(architecture, width, feed_forward, experts)
    for layer, (name, shape) in itertools.product(range(layers), block.items()):
        shapes[f"blk.{layer}.{name}"] = shape

    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", _weight(rng, name, shape))
        if _has_bias(architecture, name):
            writer.add_tensor(f"{name}.bias", rng.normal(0, 0.1, shape[0]).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _weight(rng, name, shape):
    if name.endswith("norm"):  # uneven channels, so that an importance matrix has something to find
        return rng.lognormal(0, 0.4, shape).astype(np.float32)
    gain = 1.5 if name in ("token_embd", "output") else 0.7
    values = rng.normal(0, gain / np.sqrt(shape[-1]), shape)
    return values.astype(np.float32 if "gate_inp" in name else np.float16)


def _has_bias(architecture, name):
    if architecture == "gpt2":
        return name.startswith("blk.") or name == "output_norm"
    return architecture.startswith("qwen2") and name.endswith(("attn_q", "attn_k", "attn_v"))


def _kv_heads(architecture):
    return HEADS if architecture == "gpt2" else HEADS // 2


def _block_shapes(architecture, width, feed_forward, experts):
    """In numpy's order: (outputs, inputs)."""
    keys = width // HEADS * _kv_heads(architecture)
    up, down = (feed_forward, width), (width, feed_forward)
    shapes = {"attn_norm": (width,), "attn_output": (width, width), "ffn_norm": (width,)}
    if architecture in ("gpt2", "phi3"):
        fused = 2 if architecture == "phi3" else 1
        return shapes | {
            "attn_qkv": (width + 2 * keys, width),
            "ffn_up": (fused * feed_forward, width),
            "ffn_down": down,
        }
    shapes |= {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    dense = {"ffn_gate": up, "ffn_up": up, "ffn_down": down}
    if architecture not in MIXTURES:
        shapes |= dense
    else:
        shapes["ffn_gate_inp"] = (experts, width)
        shapes |= {f"{name}_exps": (experts, *shape) for name, shape in dense.items()}
    if architecture == "qwen2moe":
        shapes["ffn_gate_inp_shexp"] = (width,)
        shapes |= {f"{name}_shexp": shape for name, shape in dense.items()}
    if architecture == "gemma2":
        shapes |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    return shapes


def _add_settings(writer, architecture, width, feed_forward, layers, experts):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(feed_forward)
    writer.add_block_count(layers)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(_kv_heads(architecture))
    if architecture == "gpt2":
        writer.add_layer_norm_eps(1e-5)
    else:
        writer.add_layer_norm_rms_eps(1e-5)
    if architecture in MIXTURES:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if architecture == "qwen2moe":
        writer.add_expert_feed_forward_length(feed_forward)
        writer.add_expert_shared_feed_forward_length(feed_forward)
    if architecture == "granitemoe":
        writer.add_embedding_scale(2.0)
        writer.add_residual_scale(0.5)
        writer.add_attention_scale(0.2)
        writer.add_logit_scale(2.0)
    if architecture == "gemma2":
        writer.add_sliding_window(16)
        writer.add_attn_logit_softcapping(20.0)
        writer.add_final_logit_softcapping(6.0)


def _add_vocabulary(writer, merges, add_bos):
    # Byte-level BPE spells each unprintable byte as a letter from U+0100 on.
    spare = map(chr, itertools.count(256))
    tokens = [
        chr(byte) if chr(byte).isprintable() and byte != 32 else next(spare) for byte in range(256)
    ]
    tokens += [*SPECIAL, *(merge.replace(" ", "") for merge in merges)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(list(merges))
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(add_bos)
    return len(tokens)
