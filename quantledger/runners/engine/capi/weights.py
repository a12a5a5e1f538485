"""A loaded model, and its vocabulary."""

import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np

from quantledger.errors import BadInput
from quantledger.runners.engine.capi.devices import start_backends
from quantledger.runners.engine.capi.library import EngineError, Handle, Tokens, attempt, llama

_NO_DEVICES = (ctypes.c_void_p * 1)()


class Weights(Handle):
    """A loaded llama_model. With `dry`, the engine checks its tensors but loads none."""

    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int = 0,
        repack: bool = False,
        vocabulary_only: bool = False,
        dry: bool = False,
    ) -> None:
        start_backends()
        params = llama.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        if gpu_layers == 0:  # or the GPU would still pin host memory and take large batches
            params.devices = ctypes.addressof(_NO_DEVICES)
        params.use_extra_bufts, params.vocab_only, params.no_alloc = repack, vocabulary_only, dry
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE if dry else llama.LLAMA_LOAD_MODE_MMAP
        try:
            address = attempt(llama.llama_model_load_from_file, os.fsencode(path), params)
        except EngineError as error:
            raise BadInput(f"The engine cannot load {path}: {error}") from None
        super().__init__(address, llama.llama_model_free)
        vocabulary = self._vocabulary
        self.size: int = llama.llama_model_size(address)
        self.trained_length: int = llama.llama_model_n_ctx_train(address)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(vocabulary)
        self.has_tokenizer: bool = llama.llama_vocab_type(vocabulary) != llama.LLAMA_VOCAB_TYPE_NONE
        adds_bos = llama.llama_vocab_get_add_bos(vocabulary)
        self.bos: int | None = llama.llama_vocab_bos(vocabulary) if adds_bos else None

    @property
    def _vocabulary(self) -> Any:
        return llama.llama_model_get_vocab(self.pointer)

    def tokenize(self, text: bytes) -> Tokens:
        room = len(text) + 8
        while True:
            tokens = np.empty(room, np.int32)
            into = np.ctypeslib.as_ctypes(tokens)
            count = llama.llama_tokenize(self._vocabulary, text, len(text), into, room, False, True)
            if count >= 0:
                return tokens[:count].copy()
            room = -count

    def piece(self, token: int) -> bytes:
        size = -llama.llama_token_to_piece(
            self._vocabulary, token, (ctypes.c_char * 0)(), 0, 0, True
        )
        piece = ctypes.create_string_buffer(size)
        llama.llama_token_to_piece(self._vocabulary, token, piece, size, 0, True)
        return piece.raw

    def ends_turn(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self._vocabulary, token))

    def chat_prompt(self, message: bytes) -> bytes | None:
        template = llama.llama_model_chat_template(self.pointer, None)
        if template is None:
            return None
        apply: Any = llama.llama_chat_apply_template
        chat = (llama.llama_chat_message * 1)(llama.llama_chat_message(b"user", message))
        size = apply(template, chat, 1, True, None, 0)
        if size < 0:
            return None
        prompt = ctypes.create_string_buffer(size + 1)
        apply(template, chat, 1, True, prompt, size + 1)
        return prompt.raw[:size]
