"""`models/decoder.py` for one token a row."""

from torch import Tensor, nn

from refzoo.models import CausalLM, Decoder
from refzoo.ops import LayerState, Placement, Rope

from ..fusion import Fusion
from . import BLOCKS, MIXERS, MODELS, Stream
from .experts import feed_forward


def language_model(fusion: Fusion, module: CausalLM) -> None:
    backbone = fusion.exact(module.model, Decoder)
    rope = fusion.exact(backbone.rope, Rope)
    width = backbone.config.hidden_size
    pairs = (rope.config.width or rope.head_dim) // 2
    stream = Stream(fusion.buffer("stream", width), fusion.buffer("cos", pairs), fusion.buffer("sin", pairs))
    for block, state in zip(backbone.layers, backbone.states(fusion.cache), strict=True):
        pre_norm_block(fusion, block, stream, state)
    fusion.logits = fusion.linear(module.lm_head, fusion.rms_norm(backbone.norm, stream.x, width), "logits")

    def start(ids: Tensor, placement: Placement) -> None:
        """The embedding and the angles are cheap, and so come from the modules."""
        stream.x.copy_(backbone.embed_tokens(ids)[:, 0])
        rotation = rope(placement.positions)
        stream.cos.copy_(rotation.cos[:, 0, 0])
        stream.sin.copy_(rotation.sin[:, 0, 0])

    fusion.start = start


def pre_norm_block(fusion: Fusion, module: nn.Module, stream: Stream, state: LayerState | None) -> None:
    """x + mixer(norm(x)), and then x + mlp(norm(x)), under the names that every class in BLOCKS gives those parts."""
    x = stream.x
    width = x.shape[1]
    block = fusion.listed(module, BLOCKS)
    part = block.get_submodule
    mixer = fusion.listed(BLOCKS[type(block)](block), MIXERS)
    MIXERS[type(mixer)](fusion, mixer, fusion.rms_norm(part("input_layernorm"), x, width), stream, state)
    fusion.exact(part("attn_residual"), nn.Identity)
    feed_forward(fusion, part("mlp"), fusion.rms_norm(part("post_attention_layernorm"), x, width), residual=x)


MODELS[CausalLM] = language_model
