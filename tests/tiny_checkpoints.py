"""Small random Hugging Face folders, and a plain forward pass in transformers' conventions."""

import json
import struct

import gguf
import numpy as np
from scipy.special import expit, softmax

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 272,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "hidden_act": "silu",
    "rope_scaling": None,
}
GRANITE = {
    "architectures": ["GraniteMoeForCausalLM"],
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
    "tie_word_embeddings": True,
}
WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def random_weights(config):
    width, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head = config.get("head_dim", width // heads)
    keys = head * config["num_key_value_heads"]
    block = {
        "self_attn.q_proj": (head * heads, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, head * heads),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    if experts := config.get("num_local_experts"):
        block["block_sparse_moe.router.layer"] = (experts, width)
        block["block_sparse_moe.input_linear"] = (experts, 2 * inner, width)
        block["block_sparse_moe.output_linear"] = (experts, width, inner)
    else:
        block["mlp.gate_proj"] = block["mlp.up_proj"] = (inner, width)
        block["mlp.down_proj"] = (width, inner)
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        if config.get("attention_bias" if "self_attn" in name else "mlp_bias") and "proj" in name:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, shape[0])
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_safetensors(path, weights, dtype="F32"):
    table, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        data = gguf.quantize(values, gguf.GGMLQuantizationType[dtype]).tobytes()
        span = [len(body), len(body) + len(data)]
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
        body += data
    header = json.dumps(table).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + body)


def write_json(path, document):
    path.write_text(json.dumps(document))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_checkpoint(folder, dtype="F32", **changes):
    """Return the weights. Ids 0 to 255 are the bytes, 256 is "th", then three added tokens."""
    folder.mkdir(exist_ok=True)
    config = LLAMA | changes
    weights = random_weights(config)
    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", weights, dtype)
    letters = gguf.vocab.bytes_to_unicode()
    vocabulary = {letters[byte]: byte for byte in range(256)} | {"th": 256}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["t", "h"]]},
        "pre_tokenizer": WORDS,
        "added_tokens": [
            {"id": 257, "content": "<s>", "special": True},
            {"id": 258, "content": "<|end|>", "special": False},
            {"id": 259, "content": "<think>", "special": False},
        ],
    }
    write_json(folder / "tokenizer.json", tokenizer)
    special = {"bos_token": "<s>", "eos_token": {"content": "<|end|>"}}
    write_json(folder / "tokenizer_config.json", special)
    return weights


def _field(number, value):
    """One protobuf field: an integer, a 32-bit float or bytes."""
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def write_sentencepiece(path, algorithm=2, squeezes_spaces=0):
    """Ids 0 to 2 are <unk>, <s> and </s>; 256 bytes follow; then ▁, a, b, c, ab and bc."""
    pieces = [("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("</s>", 0.0, 3)]
    pieces += [(f"<0x{byte:02X}>", 0.0, 6) for byte in range(256)]
    pieces += [(letter, -9.0, 1) for letter in "▁abc"] + [("ab", -2.0, 1), ("bc", -1.0, 1)]
    path.write_bytes(
        b"".join(
            _field(1, _field(1, text.encode()) + _field(2, score) + _field(3, kind))
            for text, score, kind in pieces
        )
        + _field(2, _field(3, algorithm) + _field(35, 1))
        + _field(3, _field(1, b"identity") + _field(4, squeezes_spaces))
    )


def _frequencies(config, head):
    rope = config.get("rope_parameters") or config["rope_scaling"] or {}
    plain = rope.get("rope_theta", config["rope_theta"]) ** -(np.arange(0, head, 2) / head)
    slowed = plain / rope.get("factor", 1)
    if rope.get("rope_type") != "llama3":
        return slowed
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] / (2 * np.pi / plain)
    blend = np.clip((turns - low) / (high - low), 0, 1)
    return blend * plain + (1 - blend) * slowed


def forward(config, weights, tokens):
    count, heads = len(tokens), config["num_attention_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    angles = np.tile(np.outer(np.arange(count), _frequencies(config, head)), 2)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / size * weights[f"{name}.weight"]

    def by_head(x):
        x = x.reshape(count, -1, head).swapaxes(0, 1)
        return x.repeat(heads // len(x), axis=0)

    def rotated(x):
        first, second = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    def attention(name, x):
        query, key, value = (by_head(linear(f"{name}.{role}_proj", x)) for role in "qkv")
        scores = rotated(query) @ rotated(key).mT * config.get("attention_multiplier", head**-0.5)
        mixed = softmax(np.where(np.tri(count), scores, -np.inf), axis=-1) @ value
        return linear(f"{name}.o_proj", mixed.swapaxes(0, 1).reshape(count, -1))

    def dense(name, x):
        gate, up = linear(f"{name}.mlp.gate_proj", x), linear(f"{name}.mlp.up_proj", x)
        return linear(f"{name}.mlp.down_proj", gate * expit(gate) * up)

    def mixture(name, x):
        name += ".block_sparse_moe"
        votes = linear(f"{name}.router.layer", x)
        last_chosen = np.sort(votes)[:, [-config["num_experts_per_tok"]]]
        shares = softmax(np.where(votes >= last_chosen, votes, -np.inf), axis=-1)
        gate, up = np.split(x @ weights[f"{name}.input_linear.weight"].mT, 2, axis=-1)
        outputs = (gate * expit(gate) * up) @ weights[f"{name}.output_linear.weight"].mT
        return np.einsum("te,etw->tw", shares, outputs)

    feed_forward = mixture if "num_local_experts" in config else dense
    residual, embeddings = (
        config.get("residual_multiplier", 1),
        weights["model.embed_tokens.weight"],
    )
    x = embeddings[tokens].astype(float) * config.get("embedding_multiplier", 1)
    for name in (f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])):
        x = x + residual * attention(f"{name}.self_attn", norm(f"{name}.input_layernorm", x))
        x = x + residual * feed_forward(name, norm(f"{name}.post_attention_layernorm", x))
    head_weights = weights.get("lm_head.weight", embeddings)
    return norm("model.norm", x) @ head_weights.T / config.get("logits_scaling", 1)
