"""The tokenizer.* metadata of a model. The kind of tokenizer is read from its files or refused."""

import re

from gguf import TokenType
from pydantic import NonNegativeInt, RootModel

from quantledger.errors import BadInput
from quantledger.formats.files import read_text
from quantledger.formats.gguf_metadata import Value
from quantledger.formats.hub_folder import HubFolder, Unsupported
from quantledger.stages.conversion.byte_pairs import byte_pair_metadata
from quantledger.stages.conversion.sentence_pieces import Token, read_sentence_pieces
from quantledger.stages.conversion.tokenizer_files import (
    AddedToken,
    TokenizerConfig,
    TokenizerJson,
)

MAX_TEMPLATE_BYTES = 1 << 20

# The scores and the marker shapes are llama.cpp's conventions.
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0
_MARKER = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
_ROLES = {
    "bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding",
    "mask": "mask",
}  # fmt: skip
"""GGUF's own spelling of each special token's role."""


class _AddedIds(RootModel[dict[str, NonNegativeInt]]):
    pass


def vocabulary_metadata(folder: HubFolder, size: int) -> dict[str, Value]:
    """`size` is the number of embeddings: the vocabulary is padded to it."""
    config = TokenizerConfig()
    if "tokenizer_config.json" in folder:
        config = folder.parse("tokenizer_config.json", TokenizerConfig)
    fast = folder.parse("tokenizer.json", TokenizerJson) if "tokenizer.json" in folder else None

    if fast and any(step.type == "ByteLevel" for step in fast.splitting()):
        keys, tokens = _byte_pairs(folder, fast)
    elif "tokenizer.model" in folder:
        keys, tokens = _sentence_pieces(folder)
    else:
        raise Unsupported(
            f"{folder.path} has neither a byte-level tokenizer.json nor a tokenizer.model"
        )
    if max(tokens, default=0) >= size:
        raise BadInput(
            f"{folder.path}: the tokenizer has {max(tokens) + 1:,} tokens, "
            f"but the model has {size:,} embeddings"
        )
    is_scored = keys["model"] == "llama"
    tokens |= _added_tokens(folder, config, fast, tokens if is_scored else {})
    listed = [
        tokens.get(number) or Token(f"[PAD{number}]", _PADDING_SCORE, TokenType.UNUSED)
        for number in range(size)
    ]
    texts = [token.text for token in listed]
    keys["tokens"] = texts
    keys["token_type"] = [token.type for token in listed]
    if is_scored:
        keys["scores"] = [token.score for token in listed]
    keys |= _special_ids(folder, config, texts) | _switches(folder, config, fast, keys)
    return {f"tokenizer.ggml.{key}": keys[key] for key in keys} | _chat_templates(folder, config)


def _byte_pairs(
    folder: HubFolder, fast: TokenizerJson
) -> tuple[dict[str, Value], dict[int, Token]]:
    keys = byte_pair_metadata(fast, folder.file("tokenizer.json"))
    if not isinstance(fast.model.vocab, dict):
        raise BadInput(f"{folder.file('tokenizer.json')}: model.vocab does not map text to ids")
    normal = int(TokenType.NORMAL)
    return keys, {number: Token(text, 0.0, normal) for text, number in fast.model.vocab.items()}


def _sentence_pieces(folder: HubFolder) -> tuple[dict[str, Value], dict[int, Token]]:
    pieces = read_sentence_pieces(folder.file("tokenizer.model"))
    keys: dict[str, Value] = {"model": "llama", "pre": "default"}
    if not pieces.adds_space_prefix:
        keys["add_space_prefix"] = False
    return keys, dict(enumerate(pieces.tokens))


def _added_tokens(
    folder: HubFolder, config: TokenizerConfig, fast: TokenizerJson | None, typed: dict[int, Token]
) -> dict[int, Token]:
    """Three files may list them. tokenizer.json also repeats the tokens that are `typed`."""
    added: dict[int, AddedToken] = {}
    if "added_tokens.json" in folder:
        for text, number in folder.parse("added_tokens.json", _AddedIds).root.items():
            added[number] = AddedToken(content=text)
    for token in fast.added_tokens if fast else []:
        if token.id not in typed or typed[token.id].text != token.content:
            added[token.id] = token
    added |= config.added_tokens_decoder
    return {
        number: Token(token.content, _ADDED_SCORE, TokenType.CONTROL)
        if token.special or _MARKER.fullmatch(token.content)
        else Token(token.content.replace("\u2581", " "), _ADDED_SCORE, TokenType.USER_DEFINED)
        for number, token in added.items()
    }


def _special_ids(folder: HubFolder, config: TokenizerConfig, texts: list[str]) -> dict[str, Value]:
    """By the text that the tokenizer gives each role, or else by the id in config.json."""
    model_config = folder.json("config.json")
    ids: dict[str, Value] = {}
    for role, spelling in _ROLES.items():
        text = getattr(config, f"{role}_token")
        number = texts.index(text) if text in texts else model_config.get(f"{role}_token_id")
        if type(number) is int and 0 <= number < len(texts):
            ids[f"{spelling}_token_id"] = number
    return ids


def _switches(
    folder: HubFolder, config: TokenizerConfig, fast: TokenizerJson | None, keys: dict[str, Value]
) -> dict[str, Value]:
    switches: dict[str, bool] = {}
    if keys["model"] == "gpt2":
        # Unsaid, the engine would choose by the pre-tokenizer's name.
        switches["add_bos_token"] = False
    for step in fast.post_processor.flattened() if fast and fast.post_processor else []:
        if step.type == "ByteLevel":
            switches.setdefault("add_eos_token", False)
            continue
        parts = [part.get("SpecialToken", {}).get("id", "") for part in step.single]
        before, after = [config.bos_token], [config.eos_token]
        if parts not in ([""], [*before, ""], ["", *after], [*before, "", *after]):
            raise Unsupported(
                f"{folder.file('tokenizer.json')}: its post-processor does more than add the "
                "bos_token and eos_token of tokenizer_config.json"
            )
        if parts[0]:
            switches["add_bos_token"] = True
        if parts[-1]:
            switches["add_eos_token"] = True
    declared = {
        "add_bos_token": config.add_bos_token,
        "add_eos_token": config.add_eos_token,
        "add_space_prefix": config.add_prefix_space,
        "clean_spaces": config.clean_up_tokenization_spaces,
    }
    return {
        key: value for key, value in [*switches.items(), *declared.items()] if value is not None
    }


def _chat_templates(folder: HubFolder, config: TokenizerConfig) -> dict[str, Value]:
    """As in transformers, template files take the place of those in tokenizer_config.json."""
    templates = {}
    for name in folder.names:
        if match := re.fullmatch(r"(?:chat_template|additional_chat_templates/(.+))\.jinja", name):
            text = read_text(folder.file(name), MAX_TEMPLATE_BYTES, "a chat template")
            templates[match[1] or "default"] = text
    if not templates and isinstance(config.chat_template, str):
        templates = {"default": config.chat_template}
    elif not templates and isinstance(config.chat_template, list):
        templates = {entry.name: entry.template for entry in config.chat_template}
    keys: dict[str, Value] = {}
    if "default" in templates:
        keys["tokenizer.chat_template"] = templates.pop("default")
    if named := {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}:
        keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
        keys["tokenizer.chat_templates"] = list(named)
    return keys
