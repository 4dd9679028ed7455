"""`models/decoder.py` for one token a row."""

from torch import Tensor

from refzoo.models import CausalLM, Decoder
from refzoo.ops import Placement, Rope

from ..fusion import Fusion
from . import BLOCKS, MODELS, Stream


def language_model(fusion: Fusion, module: CausalLM) -> None:
    backbone = fusion.exact(module.model, Decoder)
    rope = fusion.exact(backbone.rope, Rope)
    width = backbone.config.hidden_size
    pairs = (rope.config.width or rope.head_dim) // 2
    stream = Stream(fusion.buffer("stream", width), fusion.buffer("cos", pairs), fusion.buffer("sin", pairs))
    for block, state in zip(backbone.layers, backbone.states(fusion.cache), strict=True):
        fusion.need(type(block) in BLOCKS, block, f"is a {type(block).__name__}, which it does not know")
        BLOCKS[type(block)](fusion, fusion.exact(block, type(block)), stream, state)
    fusion.logits = fusion.linear(module.lm_head, fusion.rms_norm(backbone.norm, stream.x, width), "logits")

    def start(ids: Tensor, placement: Placement) -> None:
        """The embedding and the angles are cheap, and so come from the modules."""
        stream.x.copy_(backbone.embed_tokens(ids)[:, 0])
        rotation = rope(placement.positions)
        stream.cos.copy_(rotation.cos[:, 0, 0])
        stream.sin.copy_(rotation.sin[:, 0, 0])

    fusion.start = start


MODELS[CausalLM] = language_model
