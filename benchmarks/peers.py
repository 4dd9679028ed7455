"""One interface to refzoo, transformers and llama.cpp: `start` runs a prompt, `decode` a number of greedy steps."""

import copy
import ctypes

import numpy as np
import torch
from llama_cpp import _logger, llama_cpp

from refzoo.decoding import Decoded, token_stream
from refzoo.fast.cpu.dense import ThreadedLinear
from refzoo.ops import KeysValues

_logger.set_verbose(False)
MOST_TOKENS = 512


class Ours:
    def __init__(self, model):
        self.model = model

    def start(self, ids, **bound):
        self.step = self.model._step(self.model.module, [ids.shape[1]] * len(ids), MOST_TOKENS, **bound)
        self.rows = [Decoded() for _ in ids]
        self.stream = token_stream(self.step, ids.to(self.model.device), self.rows, [MOST_TOKENS] * len(ids))
        self.decode(1)

    def decode(self, steps):
        for _ in range(steps * len(self.rows)):
            next(self.stream)

    def cache_bytes(self):
        """Those that the next step reads."""
        cache = self.step.cache
        attended = sum(held[:, : cache.span].nbytes for held in (*cache.keys, *cache.values))
        recurrent = [state for state in cache.states if state and not isinstance(state, KeysValues)]
        return attended + sum(held.nbytes for state in recurrent for held in state.tensors().values())


def our_engines(model):
    """A loaded model's three ways to decode, on the same weights."""
    fused = copy.copy(model)
    fused.fused = True
    shared = {id(weight): weight for weight in model.module.parameters()}
    plain = copy.deepcopy(model.module, shared)
    for layer in plain.modules():
        if type(layer) is ThreadedLinear:
            layer.__class__ = torch.nn.Linear
    return {"default": Ours(model), "fused": Ours(fused), "nn.Linear": Ours(type(model)(plain, model.tokenizer))}


class Transformers:
    """A bare loop over its cache, which is faster than its `generate`."""

    def __init__(self, model, argument="input_ids"):
        self.model = model
        self.argument = argument

    def start(self, ids, **bound):
        self.ids = ids.to(self.model.device)
        self.cache = None
        self.bound = bound or {"logits_to_keep": 1}
        self.decode(1)

    @torch.inference_mode()
    def decode(self, steps):
        for _ in range(steps):
            output = self.model(**{self.argument: self.ids}, cache=self.cache, use_cache=True, **self.bound)
            self.cache = output.past_key_values
            self.ids = output.logits[:, -1:].argmax(-1)
        self.ids.tolist()  # This waits for a GPU to finish.


class LlamaCpp:
    """With its default settings, which include a float16 cache and flash attention."""

    def __init__(self, path):
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.context = None
        self.shape = None

    def close(self):
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def start(self, ids):
        if ids.shape != self.shape:
            llama_cpp.llama_free(self.context)
            options = llama_cpp.llama_context_default_params()
            options.n_seq_max = len(ids)
            options.n_ctx = len(ids) * (ids.shape[1] + MOST_TOKENS)
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            self.context = llama_cpp.llama_init_from_model(self.model, options)
            self.shape = ids.shape
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self.ids = ids.tolist()
        self.position = 0
        self.decode(1)

    def decode(self, steps):
        for _ in range(steps):
            batch = llama_cpp.llama_batch_ext_init(self.context)
            lasts = []
            for sequence, row in enumerate(self.ids):
                for offset, token in enumerate(row):
                    index = llama_cpp.llama_batch_ext_add_token(batch, sequence, token)
                    llama_cpp.llama_batch_ext_set_pos(
                        batch, index, ctypes.pointer(llama_cpp.llama_pos(self.position + offset))
                    )
                llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
                lasts.append(index)
            assert llama_cpp.llama_process(self.context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
            llama_cpp.llama_batch_ext_free(batch)
            logits = (llama_cpp.llama_get_logits_ith(self.context, index) for index in lasts)
            self.position += len(self.ids[0])
            self.ids = [[int(np.ctypeslib.as_array(row, (self.vocabulary,)).argmax())] for row in logits]
