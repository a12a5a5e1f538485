"""Byte-level BPE: its merges, and the engine's name for the way it first splits text."""

import hashlib
from pathlib import Path

from quantledger.formats.gguf_metadata import Value
from quantledger.formats.hub_folder import Unsupported
from quantledger.stages.conversion.tokenizer_files import Step, TokenizerJson

_WORDS = "ByteLevel(words)"
_BYTES = "ByteLevel"
_DIGITS = "Digits(each)"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENGINE_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((_WORDS,), False): "gpt-2",
    ((_DIGITS, _WORDS), False): "smollm",
    ((LLAMA3_PATTERN, _BYTES), True): "llama-bpe",
    ((LLAMA3_PATTERN, _BYTES), False): "smaug-bpe",
    ((_TEKKEN_PATTERN, _BYTES), True): "tekken",
}
"""By the steps that split the text, and whether a word in the vocabulary skips the merges."""

# llama.cpp calls this one list of merges "refact" and splits off digits for it, whether or not
# tokenizer.json does. Granite 3 uses it, and must get the name that llama.cpp gives it.
_REFACT_MERGES = "da302fc35c8c328471559ef6cba43496da6a050d2b7575ea633888611b2d0ac8"


def byte_pair_metadata(tokenizer: TokenizerJson, path: Path) -> dict[str, Value]:
    model = tokenizer.model
    if model.type != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise Unsupported(f"{path}: the tokenizer is not plain byte-level BPE")
    if tokenizer.normalizer:
        raise Unsupported(f"{path}: the engine has no {tokenizer.normalizer.type} normalizer")
    steps = tuple(map(_described, tokenizer.splitting()))
    name = _ENGINE_NAMES.get((steps, model.ignore_merges))
    if name is None:
        raise Unsupported(
            f"{path}: the built-in converter does not know this pre-tokenizer, and a wrong "
            f"guess would change the tokens: {' then '.join(steps)}"
        )
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model.merges]
    digest = hashlib.sha256("\n".join(merges).encode()).hexdigest()
    if digest == _REFACT_MERGES and name in ("gpt-2", "smollm"):
        name = "refact"
    return {"model": "gpt2", "pre": name, "merges": merges}


def _described(step: Step) -> str:
    match step:
        case Step(type="ByteLevel", add_prefix_space=True):
            return "ByteLevel(prefix space)"
        case Step(type="ByteLevel"):
            return _WORDS if step.use_regex else _BYTES
        case Step(type="Digits", individual_digits=True):
            return _DIGITS
        case Step(type="Split", behavior="Isolated", invert=False, pattern={"Regex": pattern}):
            return pattern
    return step.type
