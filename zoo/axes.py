"""Which axes of a module's output are the tokens and the heads."""

from typing import NamedTuple

from torch import nn

from refzoo.models import CausalLM, CohereAsr
from refzoo.models.cohere_asr import CohereDecoder, DecoderBlock
from refzoo.models.parts import CausalStack
from refzoo.ops import Attention, GatedDeltaNet


class Axes(NamedTuple):
    """They count the batch axis."""

    tokens: tuple[int, ...] = ()
    heads: int | None = None  # Without it, an output of four axes has them on the third.
    is_state: bool = False  # It is left after the last token, so padding would reach it.


def axes_of(root: nn.Module) -> dict[nn.Module, Axes]:
    """For the modules that read a decoder's tokens. An encoder's and a head's have no such axis."""
    axes: dict[nn.Module, Axes] = {}
    stacks = [module for module in root.modules() if isinstance(module, CausalStack)]
    for part in (part for stack in stacks for part in stack.modules()):
        axes.setdefault(part, Axes(tokens=(1,)))
        if isinstance(part, Attention):
            axes[part.probs] = Axes(tokens=(2, 3), heads=1)
        if isinstance(part, GatedDeltaNet):
            axes[part.state] = Axes(heads=1, is_state=True)
            axes[part.decay] = axes[part.beta] = Axes(tokens=(1,), heads=2)
    for stack in stacks:
        if isinstance(stack, CohereDecoder):
            axes |= dict.fromkeys(_audio_readers(stack), Axes())
    return axes | dict.fromkeys(language_heads(root), Axes(tokens=(1,)))


def _audio_readers(decoder: CohereDecoder) -> list[nn.Module]:
    """The layers of a speech decoder whose rows are the encoder's states."""
    attentions = [block.encoder_attn for block in decoder.modules() if isinstance(block, DecoderBlock)]
    layers: list[nn.Module] = [layer for attention in attentions for layer in (attention.k_proj, attention.v_proj)]
    if decoder.config.encoder:
        layers.append(decoder.proj)
    return [part for layer in layers for part in layer.modules()]


def language_heads(root: nn.Module) -> list[nn.Module]:
    """The layer that gives a logit for each token of the vocabulary, if the model has one."""
    if isinstance(root, CausalLM):
        return [root.lm_head]
    return [root.proj_out] if isinstance(root, CohereAsr) else []
