"""What a model's header says about it."""

import hashlib
import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import prod

from quantledger.formats.ggml_types import type_name
from quantledger.formats.gguf_header import Header, TensorInfo, joined
from quantledger.formats.gguf_metadata import ARRAY, Metadata, encode_name
from quantledger.formats.vocabulary import TOKENS_KEY
from quantledger.schemas.base import Model, Sha256

CHAT_TEMPLATE_KEYS = "tokenizer.chat_template"
_VALUE_SHOWN = 60
# The first that is found in a tensor's name decides.
_ROLES = {
    "norm": re.compile(r"norm(_\w+)?\.\w+$"),
    "embedding": re.compile(r"^(\w+_)?(token|position)_embd\."),
    "output": re.compile(r"^output\."),
    "router": re.compile(r"\.(ffn_gate_inp|exp_probs)"),
    "experts": re.compile(r"_(ch)?exps\."),
    "attention": re.compile(r"attn_"),
    "feed-forward": re.compile(r"ffn_"),
    "state-space": re.compile(r"\.(ssm|shortconv|time_mix)"),
    "other": re.compile(""),
}


class Share(Model):
    tensors: int
    parameters: int
    bytes: int
    bits_per_weight: float | None

    @classmethod
    def of(cls, tensors: Iterable[TensorInfo]) -> "Share":
        tensors = list(tensors)
        parameters = sum(prod(tensor.shape) for tensor in tensors)
        size = sum(tensor.size for tensor in tensors)
        bits = 8 * size / parameters if parameters else None
        return cls(tensors=len(tensors), parameters=parameters, bytes=size, bits_per_weight=bits)


class Summary(Share):
    architecture: str | None
    size: int
    """Of its files, headers included."""
    shards: int
    shard: int | None
    """Counted from 1, if this is a later shard on its own."""
    layers: int | None
    context_length: int | None
    experts: int | None
    vocabulary: int | None
    tokenizer_sha256: Sha256 | None
    by_type: dict[str, Share]
    by_role: dict[str, Share]


def summarize(shards: list[Header]) -> Summary:
    model = joined(shards)
    metadata = model.metadata
    architecture = metadata.get("general.architecture")

    def number(key: str) -> int | None:
        value = metadata.get(f"{architecture}.{key}")
        return value if type(value) is int else None

    return Summary(
        **dict(Share.of(model.tensors.values())),
        architecture=architecture if isinstance(architecture, str) else None,
        size=sum(shard.path.stat().st_size for shard in shards),
        shards=model.shards,
        shard=model.shard + 1 if model.shard else None,
        layers=number("block_count"),
        context_length=number("context_length"),
        experts=number("expert_count"),
        vocabulary=_items(metadata, TOKENS_KEY),
        tokenizer_sha256=tokenizer_digest(metadata),
        by_type=_shares(model, lambda tensor: type_name(tensor.type_id)),
        by_role=_shares(model, role),
    )


def role(tensor: TensorInfo) -> str:
    return next(name for name, pattern in _ROLES.items() if pattern.search(tensor.name))


def _shares(model: Header, group_of: Callable[[TensorInfo], str]) -> dict[str, Share]:
    groups = defaultdict(list)
    for tensor in model.tensors.values():
        groups[group_of(tensor)].append(tensor)
    shares = {name: Share.of(tensors) for name, tensors in groups.items()}
    return dict(sorted(shares.items(), key=lambda item: -item[1].bytes))


def is_tokenizer_key(key: str) -> bool:
    return key.startswith("tokenizer.") and not key.startswith(CHAT_TEMPLATE_KEYS)


def tokenizer_digest(metadata: Metadata) -> str | None:
    """Of every tokenizer key but the chat templates, as stored, in order of name."""
    keys = sorted(filter(is_tokenizer_key, metadata))
    stored = b"".join(encode_name(key) + metadata.encoded[key] for key in keys)
    return hashlib.sha256(stored).hexdigest() if keys else None


def _items(metadata: Metadata, key: str) -> int | None:
    """An array's length, without decoding it. None for any other value."""
    encoded = metadata.encoded.get(key, b"")
    return struct.unpack_from("<IIQ", encoded)[2] if encoded[:1] == bytes([ARRAY]) else None


def brief(metadata: Metadata, key: str) -> str | None:
    """A value in one short line, which has its digest if it cannot hold all of it."""
    if key not in metadata:
        return None
    digest = f"sha256:{hashlib.sha256(metadata.encoded[key]).hexdigest()[:12]}"
    items = _items(metadata, key)
    if items is not None and len(metadata.encoded[key]) > _VALUE_SHOWN:
        return f"{items:,} items, {digest}"
    text = json.dumps(metadata[key], ensure_ascii=False)
    return text if len(text) <= _VALUE_SHOWN else f"{text[: _VALUE_SHOWN - 21]}… {digest}"
