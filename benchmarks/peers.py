"""One interface to refzoo and its peers: `start` runs a prompt, `decode` a number of greedy steps."""

import copy

import torch

from refzoo.decoding import Decoded, token_stream
from refzoo.fast.cpu.dense import ThreadedLinear
from refzoo.ops import KeysValues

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
