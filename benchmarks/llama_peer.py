"""llama.cpp, with the interface of `peers.py`."""

import ctypes

import numpy as np
import torch
from llama_cpp import _logger, llama_cpp

from peers import MOST_TOKENS

_logger.set_verbose(False)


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
